"""Runs any PyTorch module as the reference, and finds where and why a candidate departs from it.

It records the reference's cases, answers them with a candidate class, and proposes lines and edits. Whether a
case passes, and whether an edit reproduces the candidate, is decided in Go.
"""
