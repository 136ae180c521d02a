"""The GPU back end: Triton kernels. Writing their source needs no Triton; running it does."""
