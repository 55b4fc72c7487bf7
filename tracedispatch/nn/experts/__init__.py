"""Mixtures of experts: ragged matmuls, and experts that are written densely."""
