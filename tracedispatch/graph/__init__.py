"""Graphs: their nodes, their recorder, their interpreter and their printed form."""
