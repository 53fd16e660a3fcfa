"""The Python that drives real PyTorch. It runs, measures and proposes, and every verdict is reached in Go."""
