# For task=forecast and task=backtest: a renewal equation, which also gives R by date.
defaults:
  - /renewal_schema@_here_
  - _self_

# Each is in days: {mean: 3, sd: 1.5}, a distribution, or a list of probabilities by day.
generation_time: null # from one infection to the next; a list begins at day 1
delay: null # from infection to the date on which it is counted; a list begins at day 0
use_inference: false # true fits it as the group inference says, in place of its own quick way
