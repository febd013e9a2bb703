defaults:
  - /single_schema@_here_
  - _self_
