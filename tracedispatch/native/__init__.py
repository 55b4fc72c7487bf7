"""Building, loading and calling the C++ kernels. Each operator's own are in its home, under `nn`."""
