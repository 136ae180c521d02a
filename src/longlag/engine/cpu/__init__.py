"""The CPU back end: Numba kernels, kept on disk as machine code."""
