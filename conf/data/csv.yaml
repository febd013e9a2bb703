# Your own counts by date, from a text table or an xlsx file.
defaults:
  - /csv_schema@_here_
  - _self_

path: null
population: null
kind: null # incidence (new cases) or prevalence (those infectious at the time)
every: null # the days that each count totals, such as 7; needed unless the dates are daily
dated_by: end # or start: which day of its week a weekly total is dated by
held_out: 0 # the last days, which are not fitted
title: null # the file's name
label: null # the column's name

# Each of these is found from the file where that is unambiguous.
date_column: null # a name, or a number from 1
count_column: null
day_first: null
decimal: null
sheet: null
encoding: null

deaths_column: null # new deaths, for model=seird
