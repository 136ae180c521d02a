# @package _global_
# The gradient's norm is clipped to 1.
trainer:
  gradient_clip_val: 1.0
