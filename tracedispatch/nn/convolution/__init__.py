"""Convolutions, depthwise and dense."""
