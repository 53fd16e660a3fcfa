"""Runs any module as the reference, and finds where and why a candidate departs from it."""
