"""Kernels for a row plan, as cells with vector states have. Each tensor in them has one element a thread."""
