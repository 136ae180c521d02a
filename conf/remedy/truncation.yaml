# @package _global_
# Truncated backpropagation bounds an explosion, and hides every longer lag.
defaults:
  - override /cell: rnn

cell:
  init: orthogonal
training:
  truncate: 20
