defaults:
  - /nested_schema@_here_
  - _self_

live_points: null # in all the runs together; null leaves it to the sampler
runs: 4
target_error: null # of the log evidence
target_ess: null
max_calls: null
max_seconds: null
importance: true
threads: null
devices: null # a count, or all
progress: true
