defaults:
  - /sir_schema@_here_
  - _self_

priors:
  beta: TruncatedNormal(2, 1, low=0) # transmission rate, per day
  gamma: TruncatedNormal(0.4, 0.5, low=0) # recovery rate, per day
  phi_inv: Exponential(5) # the counts have variance I + phi_inv * I^2
initial_infectious: 1
steps_per_day: 8
