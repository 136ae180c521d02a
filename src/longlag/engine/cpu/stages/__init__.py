"""Kernels for a staged plan: one sample goes through each stage for a chunk of steps at a time."""
