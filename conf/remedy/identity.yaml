# @package _global_
# A recurrent matrix that starts by copying the state.
defaults:
  - override /cell: rnn

cell:
  init: identity
