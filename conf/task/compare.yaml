# @package _global_
defaults:
  - /compare_schema@task
  - /inference@task.nested: nested
  - /shared_settings@model # here model.<key> sets that key in each of the models
  - _self_
  - override /model: null

task:
  models: [sir, seir] # each a choice of model, a Python file, or {base: sir, name: ..., <keys>}
  methods: [loo, evidence]
  interval: 0.9
