"""The functions that users call: trace, jit and grad."""
