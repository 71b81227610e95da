"""Attention over a packed row: the kernels, their check, and the function that transformers' models call."""
