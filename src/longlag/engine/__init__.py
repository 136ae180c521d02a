"""Runs a cell over time: the eager loop, and the compiler that fuses it."""
