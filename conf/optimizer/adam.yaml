# Further keys: betas, eps, weight_decay, groups.
name: adam
lr: 0.003
