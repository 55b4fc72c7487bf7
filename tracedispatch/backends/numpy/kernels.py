"""The kernels of the numpy backend. None of them computes with JAX."""

from .elementwise import Elementwise
from .indexing import Indexing
from .interface import NumpyNativeFunctions
from .products import Products
from .reductions import Reductions
from .threefry import Threefry


class Kernels(Elementwise, Indexing, Products, Reductions, Threefry, NumpyNativeFunctions):
    pass
