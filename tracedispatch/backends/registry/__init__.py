"""The backends that are added to JAX's own, and how their kernels are called."""
