# @package _global_
# Siems et al. 2025: one DeltaProduct layer on words in S3, trained at length 32 and tested at 128.
defaults:
  - override /cell: deltaproduct
  - override /block: prenorm
  - override /task: group_words
  - override /scheduler: cosine

test_lengths: [64, 128]
task:
  group: S3
  length: 32
  batch_size: 16
cell:
  conv: 1
model:
  hidden_size: 32
optimizer:
  lr: 0.02
  betas: [0.9, 0.9] # a short memory keeps the steps large as the loss falls, until the eigenvalues are exact
scheduler:
  warmup: 0.1
training:
  curriculum: [4, 8, 16]
  curriculum_steps: 50
probe:
  every: ${trainer.max_steps}
  batch_size: 4
trainer:
  max_steps: 800
  val_check_interval: 400

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2,3,4
      cell.steps: 1,2
      cell.negative_eigenvalues: false,true
