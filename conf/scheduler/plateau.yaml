# Further keys: monitor, mode, factor, patience, threshold, cooldown, min_lr.
name: plateau
warmup: 0 # a share of the steps, or a whole number of them
