"""Gradient tables, and the Autograd key, which turns their formulas into `custom_vjp` rules."""
