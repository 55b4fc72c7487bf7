"""Functions of a matrix that are written with its eigenvectors or singular vectors."""
