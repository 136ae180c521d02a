"""Tables: a file is read to a data frame once, and then taken as texts, a time series or labelled series."""
