"""One module for each subcommand, with a `main(argv)` that returns the exit status."""
