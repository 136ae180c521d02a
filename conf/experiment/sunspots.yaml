# @package _global_
# Next month's sunspots from the last five years. task.path and task.target can name any table and column.
defaults:
  - override /task: forecast

task:
  path: sunspots
  length: 60
model:
  hidden_size: 32
optimizer:
  lr: 0.003
training:
  patience: 8
trainer:
  max_steps: 2000
