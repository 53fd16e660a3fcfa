"""Follows every element through one call of a module."""
