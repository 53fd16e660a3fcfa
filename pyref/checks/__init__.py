"""Compares a class with itself, which needs no reference."""
