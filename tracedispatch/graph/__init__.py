"""Graphs: their nodes, the recorder that makes them, the interpreter that runs them, and their printed form."""
