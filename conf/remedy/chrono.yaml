# @package _global_
# An LSTM whose units start with memories of up to the task's length.
defaults:
  - override /cell: lstm

cell:
  chrono: ${task.length}
