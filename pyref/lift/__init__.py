"""Reads a class as a configuration of the spec, and answers the spec's cases with it."""
