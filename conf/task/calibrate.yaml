# @package _global_
defaults:
  - /calibrate_schema@task
  - _self_

task:
  simulations: 200
  level: 0.01 # the largest probability that exact inference fails
inference:
  draws: 63 # that each true value is ranked among, after thinning
  chains: 1
