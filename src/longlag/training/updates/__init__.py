"""The parts of an update that the config chooses: the optimizer, the schedule, and truncation."""
