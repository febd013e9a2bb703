# The keys that every epidemic model has.
priors:
  phi_inv: Exponential(5) # the counts have variance mean + phi_inv * mean^2
initial_infectious: null # a number, a prior or "estimate"; null estimates it unless the data give it
start_date: null # the first modelled day, if that is before the first count
transmission: constant # or changes, decay or walk
change_dates: [] # for changes, each date; for decay, the one on which it begins
walk_every: 7 # for walk, the days between its steps
reporting: "1" # the fraction that is counted: a number or a prior
delay: null # the days from event to report: a distribution, or the probabilities of 0, 1, 2, ...
weekday: false # whether each weekday takes its own share of the reports
noise: negative_binomial # or poisson, or binomial
stochastic: false # whole people who move at random, for inference=particles
steps_per_day: null # of the solver; null chooses by the model and the number of days
