# @package _global_
# Every stock cell on adding, with one recipe and 1,000 steps. `longlag reach` finds each one's longest.
defaults:
  - override /task: adding

task:
  length: 1000
  batch_size: 8
  evaluation_size: 128
model:
  hidden_size: 16
cells: # chrono initialisation for the gated cells, and small matrix states; all else is at its default
  lstm: &chrono
    chrono: ${task.length}
  gru: *chrono
  gru_torch: *chrono
  lstm_peephole: *chrono
  lstm_layernorm: *chrono
  janet: *chrono
  mingru: *chrono
  slstm: *chrono
  deltanet: &small {heads: 2, conv: 1}
  gated_deltanet: *small
  deltaproduct: *small
  mlstm: *small
  gla: {heads: 2}
  mamba: {conv: 1, d_state: 4}
  mamba2: {conv: 1, d_state: 4}
  rglru: {conv: 1}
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
      cell: >-
        rnn,lstm,gru,gru_torch,lstm_1997,lstm_peephole,lstm_layernorm,janet,indrnn,cornn,lem,mingru,lru,slstm,lmu,exprnn,
        deltanet,gated_deltanet,deltaproduct,gla,mamba,mamba2,mlstm,rglru,attention
