# @package _global_
# The sentiment of sentences from film reviews (Socher et al. 2013). task.path can name a local folder.
defaults:
  - override /task: text_classification

task:
  path: sst2
  batch_size: 64
cells:
  lstm:
    chrono: 50
  gru:
    chrono: 50
model:
  embedding_std: 0.1
  embedding_dropout: 0.75
optimizer:
  lr: 0.003
training:
  patience: 8
trainer:
  max_steps: 2000
  val_check_interval: 25
