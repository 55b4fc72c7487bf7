import numpy as np

from .interface import StoredNativeFunctions


class Kernels(StoredNativeFunctions):
    def neg(self, x, /, **params):
        return -x

    def relu(self, x, /):
        return np.maximum(x, 0)

    def softmax(self, x, /, *, axis):
        y = np.exp(x.astype(np.float32) - x.max(axis, keepdims=True))
        y /= y.sum(axis, keepdims=True)
        return y, lambda g: (y * (g - (g * y).sum(axis, keepdims=True)),)

    def twice(self, x, /):
        return 2 * x

    def twice_shape(self, x, /):
        return x
