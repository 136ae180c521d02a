# @package _global_
# Three cells on folk tunes, at the widths of Chung et al. 2014. task.path can name a local file.
defaults:
  - jsb

task:
  path: nottingham
optimizer:
  lr: ${by_cell:{rnn:0.003},0.01} # the rnn diverges at 0.01
trainer:
  max_steps: 6000
