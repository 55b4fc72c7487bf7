"""What holds for JAX's elementwise and data movement primitives, and for those with no home of their own."""
