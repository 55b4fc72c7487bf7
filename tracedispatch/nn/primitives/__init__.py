"""The formulas of the tables that come with the package. Each file loads when its table is first used."""
