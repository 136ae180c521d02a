"""Gradient flow and the other diagnostics: tensors in, tensors out."""
