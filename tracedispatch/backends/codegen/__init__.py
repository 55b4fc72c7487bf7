"""Backend files: reading one, generating its modules, and checking an implementation against it."""
