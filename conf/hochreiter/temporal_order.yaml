# @package _global_
# Experiment 6a of the paper: two symbols.
defaults:
  - override /task: temporal_order

task:
  variant: hochreiter
  length: 100
  evaluation_size: 2560
