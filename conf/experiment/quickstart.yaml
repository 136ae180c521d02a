# @package _global_
# Three cells on the adding problem at length 100: with this recipe the gated ones solve it, and a tanh RNN does not.
defaults:
  - override /task: adding

task:
  length: 100
  batch_size: 32
model:
  hidden_size: 32
cells: # chrono initialisation: the gates start with memories of up to the task's length
  gru:
    chrono: ${task.length}
  lstm:
    chrono: ${task.length}
optimizer:
  lr: 0.02
training:
  stop_after_solved: 100
trainer:
  max_steps: 600
  val_check_interval: 50

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      cell: rnn,gru,lstm
      seed: 0,1,2
