"""Kernels for a staged plan, as cells with matrix states have: recurrences in Triton, the rest in torch."""
