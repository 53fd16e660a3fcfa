"""Builds the two sides, plans the reference's cases and records them."""
