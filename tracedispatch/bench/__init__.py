"""The benchmark: the same unedited models under plain JAX and under this package."""
