"""Functions that read their values: guards, the segments between them, and lazy running."""
