"""The classification losses."""
