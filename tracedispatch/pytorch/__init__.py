"""The second front end: PyTorch modules as NNX models. Most of its files import PyTorch."""
