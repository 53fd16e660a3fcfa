"""Runs a GGUF file in llama.cpp, and measures its tensors. It needs no PyTorch."""
