# Further keys: steps, final_factor.
name: cosine
warmup: 0 # a share of the steps, or a whole number of them
