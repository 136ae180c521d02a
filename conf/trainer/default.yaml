# Lightning's own names. Steps are optimizer steps throughout.
max_steps: 1000 # -1 for no limit
max_epochs: null # for tasks that read a data set
max_time: null # "DD:HH:MM:SS"
val_check_interval: null # null is once an epoch, within 25 to 500 steps; on generated data, 100
log_every_n_steps: 25
limit_val_batches: 1.0 # a float is a share, an integer a count
limit_test_batches: 1.0
gradient_clip_val: 1.0 # null or 0 for no clipping
gradient_clip_algorithm: norm
accumulate_grad_batches: 1
accelerator: cpu
devices: 1
num_nodes: 1
strategy: auto
precision: 32-true
deterministic: null
detect_anomaly: false
profiler: null
num_sanity_val_steps: 0
enable_progress_bar: true
enable_model_summary: false
