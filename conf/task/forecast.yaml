defaults:
  - fit
  - /forecast_schema@_here_
  - _self_

days: 14 # past the last fitted day; it is at least data.held_out
scenario: 1.0 # a factor on transmission in the new days, or {date: factor, ...}
