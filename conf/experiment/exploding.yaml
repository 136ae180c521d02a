# @package _global_
# Large recurrent weights make the gradient explode, in an LSTM too: plain SGD with and without clipping.
defaults:
  - override /task: temporal_order
  - override /optimizer: sgd

task:
  variant: pascanu
  length: 40
model:
  hidden_size: 32
  embedding_std: 0.1 # larger inputs saturate the units, which damps the explosion
cell:
  init: orthogonal
cells:
  rnn:
    gain: 1.2
  lstm:
    gain: 8.0
optimizer:
  lr: 0.1
training:
  stop_after_solved: 0
trainer:
  max_steps: 1000
  val_check_interval: 50
  log_every_n_steps: 10

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      cell: rnn,lstm
      trainer.gradient_clip_val: null,1.0
      seed: 0,1,2
