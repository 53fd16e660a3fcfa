"""Runs stored cases under whichever PyTorch the interpreter has."""
