# Further keys: momentum, nesterov, weight_decay, groups.
name: sgd
lr: 0.01
