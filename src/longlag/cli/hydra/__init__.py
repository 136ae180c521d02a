"""All that knows Hydra: the app that trains, its config groups, sweeps and launchers."""
