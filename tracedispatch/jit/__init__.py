"""The graph executor: argument specs, plans, and the programs that they run."""
