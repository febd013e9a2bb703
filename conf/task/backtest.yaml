defaults:
  - /backtest_schema@_here_
  - _self_

days: 14 # that each past forecast covers
dates: 12 # how many recent dates to forecast from, or a list of the last date that each fit sees
