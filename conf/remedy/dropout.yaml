# @package _global_
# Dropout between two layers leaves the path through time alone.
defaults:
  - override /cell: rnn

cell:
  init: orthogonal
model:
  num_layers: 2
  dropout: 0.2
