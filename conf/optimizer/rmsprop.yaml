# Further keys: alpha (0.9), eps, momentum, weight_decay, groups.
name: rmsprop
lr: 0.001
