"""Layers that run a cell over time, and the networks built from them."""
