# @package _global_
# What `slurm` does, on this machine and with every job at once. It needs probgraph[submitit].
defaults:
  - submitit_local@_global_.hydra.launcher
  - _self_

hydra:
  launcher:
    timeout_min: 1440
    stderr_to_stdout: true
  job:
    env_set:
      XLA_PYTHON_CLIENT_PREALLOCATE: "false" # or the first job would take most of a GPU's memory
