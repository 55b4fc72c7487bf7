"""Attention and its backward pass."""
