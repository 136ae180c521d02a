# @package _global_
# Grazzi et al. 2025: parity, trained at lengths 3 to 40 and tested to 256. Cells are in conf/state_tracking.
defaults:
  - /state_tracking: lstm
  - override /block: prenorm
  - override /task: parity
  - override /scheduler: cosine

test_lengths: [64, 128, 256]
task:
  length: 40
  min_length: 3
  batch_size: 16
model:
  hidden_size: 32
cells:
  lstm: {forget_bias: 0}
  slstm: {init: xlstm}
  deltanet: {heads: 2, conv: 1}
  mamba: {conv: 1}
  mlstm: {heads: 2, conv: 1, expand: 1}
  attention: {heads: 2}
optimizer:
  lr: 0.02
  betas: [0.9, 0.9] # a short memory keeps the steps large as the loss falls, until the eigenvalues are exact
scheduler:
  warmup: 0.1
training:
  curriculum: [3, 4, 5, 6, 7, 8, 9, 10]
  curriculum_steps: 25
probe:
  every: ${trainer.max_steps}
  batch_size: 4
trainer:
  max_steps: 600
  val_check_interval: 300

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2,3,4
      state_tracking: lstm,slstm,deltanet_negative,deltanet,mamba_negative,mamba,mlstm,attention
