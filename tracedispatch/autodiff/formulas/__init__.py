"""The formulas of the default table."""

from tracedispatch.autodiff.formulas.composites import FORMULAS

__all__ = ["FORMULAS"]
