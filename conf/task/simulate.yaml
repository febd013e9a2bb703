# @package _global_
defaults:
  - /simulate_schema@task
  - _self_
  - override /inference: null

task:
  draws: 200 # data sets, each with its own parameters from the priors
  days: null # null takes as many as the data span
