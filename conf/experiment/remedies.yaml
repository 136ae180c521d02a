# @package _global_
# Remedies for a vanishing gradient, one at a time, on temporal order. They are the files in conf/remedy.
defaults:
  - /remedy: none
  - override /task: temporal_order

task:
  variant: pascanu
  length: 40
model:
  hidden_size: 32
  embedding_std: 0.1 # larger inputs saturate a plain RNN, whatever the remedy
training:
  stop_after_solved: 0
trainer:
  max_steps: 800
  val_check_interval: 50

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      remedy: none,clipping,regulariser,orthogonal,identity,truncation,dropout,gates,forget_bias,chrono
      seed: 0,1,2
