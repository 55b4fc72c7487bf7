"""Every private JAX and Flax name, and every difference between their versions."""
