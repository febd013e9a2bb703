# For task=forecast and task=backtest: a regression that learns from all places and seasons.
defaults:
  - /pooled_schema@_here_
  - _self_

use_inference: false # true fits it as the group inference says, in place of its own quick way
