"""Where measurements go: Lightning's loggers and wandb, from a run or from a model that is watched."""
