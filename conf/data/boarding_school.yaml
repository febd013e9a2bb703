# "Influenza in a boarding school", British Medical Journal 1:578, 1978.
defaults:
  - /counts_schema@_here_
  - _self_

title: Influenza in a boarding school, 1978
label: Boys in bed
population: 763
kind: prevalence
every: 1
held_out: 0
cumulative: null # true if the counts are running totals, whose differences are fitted
from_start: null # true if nothing happened before the first modelled day; a delay may need it
start_date: "1978-01-22" # of the first count
initial_infectious: 1 # on the day before it; null if that is unknown
counts: [3, 8, 26, 76, 225, 298, 258, 233, 189, 128, 68, 29, 14, 4]
