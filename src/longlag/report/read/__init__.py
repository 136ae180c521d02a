"""Finds run directories, and reads what a comparison needs from them."""
