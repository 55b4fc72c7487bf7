"""Passes from a graph to a graph: patterns, their matcher, and clean-up. None knows a particular operator."""
