"""The CPU back end: kernels written as Python source, and compiled by LLVM."""
