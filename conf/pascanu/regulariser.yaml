# @package _global_
# Clipping, and the penalty on steps that change the gradient's norm at the paper's weight.
training:
  regulariser: 4.0
trainer:
  gradient_clip_val: 1.0
