"""Judges each step that a port shows on the port's own inputs, so that no error piles up."""
