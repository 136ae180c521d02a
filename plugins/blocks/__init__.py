"""The stock blocks."""
