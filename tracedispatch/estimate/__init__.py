"""`td.estimate`: a step's memory and time on a TPU slice that is not at hand."""
