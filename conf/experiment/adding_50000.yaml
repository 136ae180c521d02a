# @package _global_
# An LSTM on the adding problem at length 50,000. A narrow cell and a small batch keep a step cheap.
defaults:
  - override /task: adding

task:
  length: 50000
  batch_size: 8
  evaluation_size: 128
model:
  hidden_size: 16
cells:
  lstm:
    chrono: ${task.length}
optimizer:
  lr: 0.1 # the marker's weights must grow past ln(50,000) to open the input gates
training:
  stop_after_solved: 0
probe:
  every: ${trainer.max_steps}
  batch_size: 4
trainer:
  max_steps: 2000
  val_check_interval: 100
