defaults:
  - /sir_schema@_here_
  - /epidemic@_here_
  - _self_

priors: # these suit influenza
  beta: TruncatedNormal(2, 1, low=0) # transmission rate, per day
  gamma: TruncatedNormal(0.4, 0.5, low=0) # recovery rate, per day
  r0: null # replaces beta
  infectious_period: null # replaces gamma
stages:
  infectious: 1
