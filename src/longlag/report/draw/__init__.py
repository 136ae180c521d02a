"""The figures. Nothing here writes a file."""
