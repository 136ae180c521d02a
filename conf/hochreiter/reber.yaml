# @package _global_
# Experiment 1 of the paper: the embedded Reber grammar.
defaults:
  - override /task: reber
