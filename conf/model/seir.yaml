defaults:
  - /seir_schema@_here_
  - _self_

priors:
  r0: LogNormal(log(3), 0.75)
  latent_period: LogNormal(log(1.5), 0.5) # days
  infectious_period: LogNormal(log(2.5), 0.5) # days
  phi_inv: Exponential(5) # the counts have variance I + phi_inv * I^2
initial_infectious: 1
steps_per_day: 16
