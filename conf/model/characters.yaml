# For task=train: a transformer that predicts the next character of a text.
defaults:
  - /characters_schema@_here_
  - _self_

path: null # of a UTF-8 file
held_out: 0.1 # the share of the text, from its end, that is not trained on
most_held_out: 50000 # in bytes, so that an evaluation round of a long text stays short
patience: 6 # stop after this many evaluation rounds with no new best
context: 64
batch_size: 16
width: 64
heads: 4
layers: 2
dropout: 0.0
