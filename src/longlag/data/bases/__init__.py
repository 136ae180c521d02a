"""The classes that tasks derive from."""
