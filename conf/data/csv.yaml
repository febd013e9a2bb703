# Your own counts by date, from a text table or an xlsx file. With model=formula it is any table,
# and takes only path, title, decimal, sheet and encoding.
defaults:
  - /csv_schema@_here_
  - _self_

path: null
population: null # a number, or a table with a row for each place
kind: null # incidence (new cases) or prevalence (those infectious at the time)
every: null # the days that each count totals, such as 7; needed unless the dates are daily or weekly
dated_by: null # end or start: the day that dates a weekly total; end, unless its column's name says
group_column: null # the column of places, to read them all
snapshots: null # a folder or a glob pattern of earlier publications of the file
report_column: null # the column that says when each count was reported
held_out: 0 # the last days, which are not fitted
from_start: null # true if nothing happened before the first modelled day; a delay may need it
title: null # the file's name
label: null # the column's name

# Each of these is found from the file where that is unambiguous.
date_column: null # a name, or a number from 1
count_column: null # all, if each place has a column
population_column: null
day_first: null
weeks: null # iso or mmwr: the calendar of numbered weeks
revisions: null # added or total: what each report in a reporting triangle gives
decimal: null
sheet: null
encoding: null

# Each of these must be set where the file leaves it in doubt.
place: null # the label of the rows to read, column!=label to leave some out, or a list of these
cumulative: null # true if the counts are running totals, whose differences are fitted
absent: null # zero or missing: what a date with no row means
suppressed_below: null # the number that a count shown as * is less than

deaths_column: null # new deaths, for model=seird
deaths_cumulative: null # needed only if the deaths differ from the counts in this
