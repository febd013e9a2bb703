defaults:
  - /seir_schema@_here_
  - /epidemic@_here_
  - _self_

priors: # these suit influenza
  r0: LogNormal(log(3), 0.75)
  latent_period: LogNormal(log(1.5), 0.5) # days
  infectious_period: LogNormal(log(2.5), 0.5) # days
  beta: null # replaces r0
  gamma: null # replaces infectious_period
stages:
  exposed: 1
  infectious: 1
