"""Int8 and low-rank weights for any model, as `td.Value`s."""
