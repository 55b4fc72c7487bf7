"""Kernels for particular devices. Importing this registers them."""

from tracedispatch.backends import cpu_attention  # noqa: F401
