"""Plain Flax models for the demo, the tests and the benchmark. They use nothing else in this package."""
