# @package _global_
# The sentiment of sentences from film reviews (Socher et al. 2013). task.path can name a local folder.
defaults:
  - override /task: text_classification

task:
  path: sst2
model:
  embedding_std: 0.1
  embedding_dropout: 0.5
optimizer:
  lr: 0.002
training:
  patience: 8
trainer:
  max_steps: 3000
  val_check_interval: 50
