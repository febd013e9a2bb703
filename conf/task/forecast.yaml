defaults:
  - fit
  - /forecast_schema@_here_
  - _self_

days: 14 # past the last fitted day; it is at least data.held_out
scenario: 1.0 # a factor on transmission in the new days, or {date: factor, ...}
backtests: 4 # how many past forecasts are scored beside a flat baseline; 0 makes none
target: null # its name in hub.csv, such as "wk inc flu hosp"; null makes one from data.label
