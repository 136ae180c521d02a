"""From the graph of a step to what a kernel computes, forward and backward. No plan knows a processor."""
