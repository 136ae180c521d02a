# @package _global_
# A tanh RNN on temporal order (Pascanu et al. 2013, Figure 7). The three methods are the files in conf/pascanu.
defaults:
  - /pascanu: sgd
  - override /cell: rnn
  - override /task: temporal_order
  - override /optimizer: sgd

task:
  variant: pascanu
  batch_size: 20
  evaluation_size: 10000
model:
  hidden_size: 50
  embedding_size: 6
  embedding_std: 0.5 # with the cell's input weights, a symbol then drives each unit by about 0.1
cells:
  rnn:
    gain: 1.6 # a spectral radius near the paper's 0.95
training:
  stop_after_solved: 0
probe:
  every: ${trainer.max_steps}
trainer:
  max_steps: 20000
  val_check_interval: 1000
  log_every_n_steps: 250

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2,3,4
      task.length: 20,50
      pascanu: sgd,clipping,regulariser
