# @package _global_
# Name the speaker from a series of unequal length (Kudo, Toyama and Shimbo 1999). task.path can name any UCR or UEA set.
defaults:
  - override /task: series_classification

task:
  path: japanese_vowels
cells:
  lstm:
    chrono: 100
  gru:
    chrono: 100
optimizer:
  lr: 0.005
trainer:
  max_steps: 600
