"""Passes from a graph to a graph: composite recognition, clean-up and grouping."""
