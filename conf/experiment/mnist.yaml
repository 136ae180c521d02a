# @package _global_
# Digits read one pixel at a time; add task.permuted=true for a random order. task.path can name a local folder.
defaults:
  - override /task: pixel_mnist

task:
  path: mnist
cells:
  lstm:
    chrono: 784
  gru:
    chrono: 784
model:
  hidden_size: 48
optimizer:
  lr: 0.005
trainer:
  max_steps: 2000
