"""The second front end: PyTorch modules as NNX models. Only `module.py` can be imported without PyTorch."""
