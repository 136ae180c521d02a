"""What both back ends use to write a kernel: its source text, and the order of its weights."""
