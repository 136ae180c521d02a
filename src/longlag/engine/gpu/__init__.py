"""The GPU back end: Triton kernels. Only `kernel` and `language` import Triton."""
