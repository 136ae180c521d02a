"""The small language that CPU kernels are written in, and its way to machine code."""
