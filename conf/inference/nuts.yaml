defaults:
  - /nuts_schema@_here_
  - _self_

draws: 1000 # per chain
chains: 4
warmup: null # null leaves it to the sampler
target_accept: 0.8
max_tree_depth: 10
metric: auto
log_likelihood: true # which LOO needs
threads: null
progress: true
