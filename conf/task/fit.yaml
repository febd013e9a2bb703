defaults:
  - /fit_schema@_here_
  - _self_

interval: 0.9 # the probability inside the bands of the compartments
