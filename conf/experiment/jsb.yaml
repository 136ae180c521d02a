# @package _global_
# Three cells on Bach chorales, at the widths of Chung et al. 2014. task.path can name a local file.
defaults:
  - override /task: music

task:
  path: jsb
  batch_size: 8
model:
  hidden_size: ${by_cell:{rnn:100,gru:46,lstm:36},46}
optimizer:
  lr: 0.003
training:
  weight_noise: 0.075
  patience: 25
trainer:
  max_steps: 20000

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      cell: rnn,gru,lstm
