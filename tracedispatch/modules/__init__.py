"""The paths of NNX modules, and the globs that choose among them."""
