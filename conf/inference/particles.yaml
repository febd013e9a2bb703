# Particle MCMC, for stochastic models. It chooses whatever is null.
defaults:
  - /particles_schema@_here_
  - _self_

draws: 1000 # per chain
chains: 4
warmup: null
particles: null
thin: null
threads: null
devices: null # a count, or all
progress: true
