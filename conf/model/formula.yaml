# @package _global_
# A regression on the columns of any table, which data.path names.
defaults:
  - /formula_schema@model
  - _self_
  - override /data: csv

model:
  formula: null # such as y ~ x + s(t) + (1 + x | group)
  # or student, bernoulli, binomial, poisson, negative_binomial, gamma, beta, ordinal, weibull, lognormal
  family: normal
  link: null # probit or cloglog for a binary outcome; probit for an ordinal one
  scale: null # a formula for the log of the family's scale, such as ~ x
  priors: {} # by a latent's name or class, such as b: Normal(0, 1)
  missing: error # or drop, to leave out the rows that lack a predictor
