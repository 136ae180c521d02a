# @package _global_
# Experiment 4 of the paper, at T = 1000.
defaults:
  - override /task: adding

task:
  variant: hochreiter
  length: 1000
  evaluation_size: 2560
cells:
  lstm_1997:
    input_bias: -6.0
