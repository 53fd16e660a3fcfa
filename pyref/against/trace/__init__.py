"""Records the steps of a run, and matches them with another run's by value."""
