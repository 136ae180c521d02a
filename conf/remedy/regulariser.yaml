# @package _global_
# Pascanu's penalty on steps that change the gradient's norm.
defaults:
  - override /cell: rnn

training:
  regulariser: 2.0
