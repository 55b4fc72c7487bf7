"""One program for a range of sizes: arrays are padded, and each operator that would see that is masked."""

from tracedispatch.padding import bodies, indexing, layout, reductions, windows  # noqa: F401  # their rules
