# @package _global_
# An LSTM whose forget gate starts nearly open.
defaults:
  - override /cell: lstm

cell:
  forget_bias: 3.0
