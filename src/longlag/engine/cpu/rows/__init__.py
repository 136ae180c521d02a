"""Kernels for a row plan: a block of samples takes each step together."""
