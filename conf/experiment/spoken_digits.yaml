# @package _global_
# Spoken digits. Set task.path to a copy of https://github.com/Jakobovski/free-spoken-digit-dataset
defaults:
  - override /task: speech

cells:
  lstm:
    chrono: 50
  gru:
    chrono: 50
optimizer:
  lr: 0.005
trainer:
  max_steps: 600
