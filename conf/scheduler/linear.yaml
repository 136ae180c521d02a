# Further keys: steps, final_factor.
name: linear
warmup: 0 # a share of the steps, or a whole number of them
