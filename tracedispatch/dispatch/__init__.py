"""The dispatcher: keys, operators and their tables, scopes, modes, and the rules for entering bodies."""
