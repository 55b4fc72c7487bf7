"""Where the modules that `gen-backend` writes import `Backend` from."""

from tracedispatch.backends.registry.backend import Backend

__all__ = ["Backend"]
