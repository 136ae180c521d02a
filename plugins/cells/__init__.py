"""The stock cells."""
