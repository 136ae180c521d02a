# @package _global_
# A recipe for each stock cell that solves adding at length 100.
defaults:
  - override /task: adding

task:
  length: 100
  batch_size: 16
  evaluation_size: 256
# cornn, lru, lmu and exprnn have no gate. They get two blocks, so that the lower one's MLP can pick the marked
# values, and short sequences first. A norm would take away the values' size.
block: >-
  ${by_cell:{cornn:{name:prenorm,norm:none},lru:{name:prenorm,norm:none},lmu:{name:prenorm,norm:none},
  exprnn:{name:prenorm,norm:none},attention:{name:prenorm,norm:none}},{name:none}}
model:
  # A rotation in an odd number of dimensions keeps one axis still, along which exprnn's sum can grow.
  hidden_size: ${by_cell:{rnn:32,indrnn:32,cornn:8,lru:8,lmu:8,exprnn:7},16}
  num_layers: ${by_cell:{indrnn:2,cornn:2,lru:2,lmu:2,exprnn:2},1}
cells:
  lstm: &chrono
    chrono: ${task.length}
  gru: *chrono
  gru_torch: *chrono
  lstm_peephole: *chrono
  lstm_layernorm: *chrono
  janet: *chrono
  mingru: *chrono
  slstm: *chrono
  rnn: {nonlinearity: relu, init: identity}
  cornn: {dt: 0.2, gamma: 0.02, epsilon: 3}
  lru: {r_min: 0.99, r_max: 0.9999, max_phase: 0.01}
  lmu: {theta: 100, order: 4}
  attention: {heads: 2, rotary: false}
  lem: {dt: 0.1}
  rglru: {conv: 1}
  deltanet: &small {heads: 2, conv: 1}
  gated_deltanet: *small
  deltaproduct: *small
  mlstm: {heads: 2, conv: 1, expand: 1}
  gla: {heads: 2}
  mamba: {conv: 1, d_state: 4}
  mamba2: {conv: 1, d_state: 8}
optimizer:
  lr: ${by_cell:{rnn:0.003,indrnn:0.005,lstm_layernorm:0.01,cornn:0.01,lru:0.01,lmu:0.01,exprnn:0.01},0.03}
training:
  stop_after_solved: 0
  curriculum: >-
    ${by_cell:{mamba:[10,30],cornn:[5,10,25,50],lru:[5,10,25,50],lmu:[5,10,25,50],exprnn:[5,10,25,50]},[]}
  curriculum_steps: 150
probe:
  every: ${trainer.max_steps}
  batch_size: 4
trainer:
  max_steps: 2500
  val_check_interval: 100

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2,3,4
      cell: >-
        attention,deltanet,gated_deltanet,deltaproduct,gla,mamba,mamba2,mlstm,rglru,rnn,lstm,gru,gru_torch,
        lstm_1997,lstm_peephole,lstm_layernorm,janet,indrnn,cornn,lem,mingru,lru,slstm,lmu,exprnn
