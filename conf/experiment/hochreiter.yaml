# @package _global_
# Four problems of Hochreiter and Schmidhuber 1997, by their criteria. They are the files in conf/hochreiter.
defaults:
  - /hochreiter: adding_100
  - override /cell: lstm_1997

task:
  batch_size: 16
model:
  hidden_size: 8
optimizer:
  lr: 0.01
training:
  stop_after_solved: 0
probe:
  every: ${trainer.max_steps}
trainer:
  max_steps: 5000
  val_check_interval: 100

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2,3,4
      hochreiter: reber,temporal_order,adding_100,adding_1000
