# @package _global_
# A recurrent matrix that preserves norms at the start.
defaults:
  - override /cell: rnn

cell:
  init: orthogonal
