"""The callbacks of every run. `Fit` lists them in the order in which they act."""
