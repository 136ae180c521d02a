"""Tables in any format as a data frame of strings, their headers, and their numbers and dates."""
