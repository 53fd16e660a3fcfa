"""Checks that a live PyTorch module equals PyTorch's Transformer block, or another module."""

from torchparity._report import Finding, Report, Scope, Source
from torchparity._review import assert_parity, review

__all__ = ["Finding", "Report", "Scope", "Source", "assert_parity", "review"]
