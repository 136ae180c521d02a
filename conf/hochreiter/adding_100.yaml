# @package _global_
# Experiment 4 of the paper, at T = 100.
defaults:
  - override /task: adding

task:
  variant: hochreiter
  length: 100
  evaluation_size: 2560
cells:
  lstm_1997:
    input_bias: -3.0
