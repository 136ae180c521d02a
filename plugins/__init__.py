"""The stock plugins, written against public names only."""
