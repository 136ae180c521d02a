"""The plan for tensor states: nodes have shapes, and products run over many steps of one sample."""
