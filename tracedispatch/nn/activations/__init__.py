"""The activations of `jax.nn`."""
