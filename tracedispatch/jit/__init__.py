"""`td.jit` and `td.trace`: options, argument specs, plans and reports."""
