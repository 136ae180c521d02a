"""A table taken as time series: its dates, the order of its rows, and their values."""
