# @package _global_
# The gradient over 1,000 steps of adding, at the start and after 100 updates (Arjovsky et al. 2016, Figure 4).
defaults:
  - override /task: adding
  - override /optimizer: rmsprop

task:
  length: 1000
  batch_size: 20
  evaluation_size: 100
model:
  hidden_size: 128
cells:
  rnn:
    gain: 1.732 # Glorot's uniform range for a square matrix
  lstm:
    gain: 1.732
probe:
  batch_size: 16
trainer:
  max_steps: 100
  gradient_clip_algorithm: value

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      cell: rnn,lstm
      seed: 0,1,2
