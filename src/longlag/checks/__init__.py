"""Checks that a cell keeps to its contract, for `longlag check` and for its author's tests."""
