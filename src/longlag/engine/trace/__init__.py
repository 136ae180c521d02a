"""From a cell to the graph of one step, and what tells when that graph is out of date."""
