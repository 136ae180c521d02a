name: none
warmup: 0 # a share of the steps, or a whole number of them
