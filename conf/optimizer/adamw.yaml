# Further keys: betas, eps, weight_decay (0.01, and none on biases and norms), groups.
name: adamw
lr: 0.003
