# @package _global_
# An LSTM whose forget gate starts half open.
defaults:
  - override /cell: lstm

cell:
  forget_bias: 0.0
