# @package _global_
# The next character of Shakespeare's plays. task.path can name any text file.
defaults:
  - override /task: language_model

task:
  path: tinyshakespeare
model:
  hidden_size: 128
  embedding_size: 32
optimizer:
  lr: 0.005
trainer:
  max_steps: 2000
