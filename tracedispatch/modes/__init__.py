"""What users put around a function: `td.Mode`, `td.autocast`, and the scope that these share."""
