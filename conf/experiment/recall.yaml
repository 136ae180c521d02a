# @package _global_
# Arora et al. 2023: every stock cell on associative recall, with accuracy against the size of its state.
defaults:
  - override /block: prenorm
  - override /task: mqar
  - override /optimizer: adamw
  - override /scheduler: cosine

task:
  length: 16
  pairs: 4
  vocabulary: 32
block:
  mlp: false
  # A convolution over two steps puts each value beside its key. Some cells have their own.
  conv: ${by_cell:{deltanet:0,gated_deltanet:0,deltaproduct:0,mamba:0,mamba2:0,mlstm:0,rglru:0},2}
model:
  hidden_size: 32
  embedding_std: 0.1
cells:
  attention: {heads: 1, rotary: false}
  deltanet: &plain {heads: 1, conv: 2}
  gated_deltanet: *plain
  deltaproduct: *plain
  gla: {heads: 1}
  mamba: {conv: 2}
  mamba2: {heads: 1, conv: 2, expand: 1, d_state: 16}
  mlstm: {heads: 1, conv: 2, expand: 1}
  rglru: {conv: 2}
optimizer:
  lr: 0.02
  betas: [0.9, 0.95]
  weight_decay: 0.1
scheduler:
  warmup: 0.1
probe:
  enabled: false
trainer:
  max_steps: 400
  val_check_interval: 200

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2,3,4
      cell: >-
        attention,deltanet,gated_deltanet,deltaproduct,gla,mamba,mamba2,mlstm,rglru,rnn,lstm,gru,gru_torch,
        lstm_1997,lstm_peephole,lstm_layernorm,janet,indrnn,cornn,lem,mingru,lru,slstm,lmu,exprnn
