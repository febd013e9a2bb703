task:
  steps: 3
  learning_rate: 0.002
  evaluate_every: 25
  checkpoint_every: 200
  devices: null
  progress: false
model:
  goal: 450.0
  frames: 2
  width: 4
  actors: 2
  unroll: 4
  lag: 2
  discount: 0.99
  reward_scale: 0.1
  entropy_cost: 0.005
data: null
inference: null
seed: 0
checkpoint: true
report: true
resume: null
