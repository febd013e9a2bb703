# SEIR with deaths, which data.deaths_column counts.
defaults:
  - seir
  - /seird_schema@_here_
  - _self_

priors:
  fatality: Beta(1, 1)
