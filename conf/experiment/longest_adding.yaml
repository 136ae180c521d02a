# @package _global_
# Every stock cell on adding, with one recipe and 1,000 steps. Change task.length to find each one's longest.
defaults:
  - override /task: adding

task:
  length: 1000
  batch_size: 8
  evaluation_size: 128
model:
  hidden_size: 16
cells: # chrono initialisation wherever a cell has it; all else is at its default
  lstm: &chrono
    chrono: ${task.length}
  gru: *chrono
  gru_torch: *chrono
  lstm_peephole: *chrono
  lstm_layernorm: *chrono
  janet: *chrono
  mingru: *chrono
  slstm: *chrono
optimizer:
  lr: 0.05
training:
  stop_after_solved: 0
probe:
  every: ${trainer.max_steps}
  batch_size: 4
trainer:
  max_steps: 1000
  val_check_interval: 100

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
      cell: rnn,lstm,gru,gru_torch,lstm_1997,lstm_peephole,lstm_layernorm,janet,indrnn,cornn,lem,mingru,lru,slstm
