# @package _global_
# Large recurrent weights make the gradient explode, in an LSTM too. Plain SGD survives only with clipping.
defaults:
  - override /task: adding
  - override /optimizer: sgd

task:
  length: 100
model:
  hidden_size: 32
cell:
  init: orthogonal
cells:
  rnn:
    gain: 2.5
  lstm:
    gain: 8.0
optimizer:
  lr: 0.05
probe:
  every: 50
trainer:
  max_steps: 300
  val_check_interval: 25
  log_every_n_steps: 5

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      cell: rnn,lstm
      trainer.gradient_clip_val: null,1.0
      seed: 0,1,2
