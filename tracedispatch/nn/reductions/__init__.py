"""Softmax, and the statistics that sum along axes."""
