# @package _global_
# A sweep's jobs side by side on this machine. It needs probgraph[joblib].
defaults:
  - joblib@_global_.hydra.launcher
  - _self_

hydra:
  launcher:
    n_jobs: -1 # one for each core
    batch_size: "1" # jobs are long, so none should queue behind another
  job:
    env_set:
      XLA_PYTHON_CLIENT_PREALLOCATE: "false" # or the first job would take most of a GPU's memory
