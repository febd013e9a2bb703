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
from_start: null # true if nothing happened before the first modelled day; a delay may need it
title: null # the file's name
label: null # the column's name

# Each of these is found from the file where that is unambiguous.
date_column: null # a name, or a number from 1
count_column: null
day_first: null
decimal: null
sheet: null
encoding: null

# Each of these must be set where the file leaves it in doubt.
place: null # the label of the rows to read, if there are several places or groups
cumulative: null # true if the counts are running totals, whose differences are fitted
absent: null # zero or missing: what a date with no row means

deaths_column: null # new deaths, for model=seird
deaths_cumulative: null # needed only if the deaths differ from the counts in this
