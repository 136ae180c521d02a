# @package _global_
# The gradient's norm is clipped to 1, as in every remedy but `none`.
defaults:
  - override /cell: rnn

trainer:
  gradient_clip_val: 1.0
