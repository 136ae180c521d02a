name: rmsprop
lr: 0.001
alpha: 0.9 # the decay of the mean square
eps: 1.0e-8
momentum: 0.0
weight_decay: 0.0
