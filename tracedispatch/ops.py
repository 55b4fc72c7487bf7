"""Operators by name: `ops.lax.dot_general`, `ops.nn.softmax`, `ops.mylib.scale` or `ops["lax::dot_general"]`.

Iterate over it for all of them. For a Python keyword, add an underscore: `ops.lax.and_`.
"""

# Any other name here would hide a library of that name.
import sys as _sys

from tracedispatch.dispatch import namespaces as _namespaces

lax = _namespaces.Namespace("lax")
nn = _namespaces.Namespace("nn")
_sys.modules[__name__].__class__ = _namespaces.Operators
