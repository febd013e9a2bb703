task:
  interval: 0.9
  models:
  - name: sir
    base: sir
    priors:
      phi_inv: Exponential(5)
      beta: TruncatedNormal(2, 1, low=0)
      gamma: TruncatedNormal(0.4, 0.5, low=0)
      r0: null
      infectious_period: null
    stages:
      infectious: 1
    initial_infectious: null
    start_date: null
    transmission: constant
    change_dates: []
    walk_every: 7
    reporting: '1'
    delay: null
    weekday: false
    noise: negative_binomial
    stochastic: false
    steps_per_day: null
  - name: poisson
    base: sir
    priors:
      phi_inv: Exponential(5)
      beta: TruncatedNormal(2, 1, low=0)
      gamma: TruncatedNormal(0.4, 0.5, low=0)
      r0: null
      infectious_period: null
    stages:
      infectious: 1
    initial_infectious: null
    start_date: null
    transmission: constant
    change_dates: []
    walk_every: 7
    reporting: '1'
    delay: null
    weekday: false
    noise: poisson
    stochastic: false
    steps_per_day: null
  methods:
  - loo
  - evidence
  nested:
    live_points: 40
    runs: 2
    target_error: null
    target_ess: null
    max_calls: null
    max_seconds: null
    importance: false
    threads: null
    devices: null
    progress: false
model: {}
data:
  title: Influenza in a boarding school, 1978
  label: Boys in bed
  population: 763
  kind: prevalence
  every: 1
  held_out: 0
  start_date: '1978-01-22'
  initial_infectious: 1.0
  counts:
  - 3
  - 8
  - 26
  - 76
  - 225
  - 298
  - 258
  - 233
  - 189
  - 128
  - 68
  - 29
  - 14
  - 4
inference:
  sampler: nuts
  draws: 30
  chains: 2
  warmup: null
  target_accept: 0.8
  max_tree_depth: 10
  metric: auto
  log_likelihood: true
  threads: null
  chain_method: auto
  devices: null
  split: chains
  dtype: float64
  superchains: null
  progress: false
seed: 0
checkpoint: true
report: false
resume: null
