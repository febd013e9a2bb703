task:
  interval: 0.9
model:
  path: /study/tiny.py
  function: model
  args: {}
  directory: /study
data: null
inference:
  draws: 100
  chains: 4
  warmup: null
  target_accept: 0.8
  max_tree_depth: 10
  metric: auto
  log_likelihood: true
  threads: null
  progress: false
seed: 0
checkpoint: true
report: false
resume: null
