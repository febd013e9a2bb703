# @package _global_
defaults:
  - /train_schema@task
  - _self_
  - override /model: cartpole
  - override /data: null
  - override /inference: null

task:
  steps: 2000 # at most: each model stops once it has learned
  learning_rate: 0.002
  evaluate_every: 25
  checkpoint_every: 200
  devices: null # a count, or all, among which each batch is divided
  progress: true
