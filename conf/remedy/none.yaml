# @package _global_
# The plain RNN, without even clipping.
defaults:
  - override /cell: rnn

trainer:
  gradient_clip_val: null
