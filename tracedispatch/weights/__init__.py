"""Quantized and low-rank weights for any model, as `td.Value`s, and their files."""
