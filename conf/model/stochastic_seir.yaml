# @package _global_
defaults:
  - /model/seir@model
  - _self_
  - override /inference: particles

model:
  stochastic: true
