name: adam
lr: 0.003
betas: [0.9, 0.999]
eps: 1.0e-8
weight_decay: 0.0
