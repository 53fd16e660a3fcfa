"""Changes a reference while it runs, in search of what a candidate does."""
