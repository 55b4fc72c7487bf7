"""The gradient tables that come with the package."""

from tracedispatch.autodiff.table import DEFAULT

__all__ = ["DEFAULT"]
