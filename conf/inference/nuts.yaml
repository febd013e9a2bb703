defaults:
  - /nuts_schema@_here_
  - _self_

sampler: nuts # or hmc, chees, slice, tempering
draws: 1000 # per chain
chains: 4
warmup: null # null leaves it to the sampler
target_accept: 0.8
max_tree_depth: 10
metric: auto
log_likelihood: true # which LOO needs
threads: null
chain_method: auto # or threads, or vectorized
devices: null # a count, or all
split: chains # what the devices divide: chains or data
dtype: float64 # or float32
superchains: null # groups of chains that share a start, for nested R-hat
progress: true
