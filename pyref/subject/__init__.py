"""Builds a class of any design, and calls it on an input."""
