"""Groups runs, sums each group up, and says what the differences between groups show."""
