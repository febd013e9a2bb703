# For task=train: an actor-learner that balances a pole.
defaults:
  - /cartpole_schema@_here_
  - _self_

goal: 450 # the average return, of 500, at which to stop
frames: 2
width: 64
actors: 32
unroll: 32
lag: 4 # the updates between the actors' copies of the weights
discount: 0.99
reward_scale: 0.1
entropy_cost: 0.005
