"""The plan for vector states: each value is a row, and products run over the samples of one step."""
