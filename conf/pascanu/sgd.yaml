# @package _global_
# Plain gradient descent.
trainer:
  gradient_clip_val: null
