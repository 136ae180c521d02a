# @package _global_
# The sentiment of whole film reviews, about 750 words each (Pang and Lee 2004). task.path can name a local file.
defaults:
  - override /task: text_classification

task:
  path: review_polarity
  min_count: 10
  batch_size: 16
cells:
  lstm:
    chrono: 2000
  gru:
    chrono: 2000
model:
  hidden_size: 32
  embedding_std: 0.1
  embedding_dropout: 0.5
optimizer:
  lr: 0.005
training:
  patience: 8
trainer:
  max_steps: 2000
  val_check_interval: 25
