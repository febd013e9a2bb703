# @package _global_
# Your own model, from a Python file.
defaults:
  - /custom_schema@model
  - _self_
  - override /data: null

model:
  path: null # of the file
  function: model # in it: a function that returns a probgraph.Model, or the model itself
  args: {} # the function's arguments, by name
  directory: . # the working directory while the file runs
