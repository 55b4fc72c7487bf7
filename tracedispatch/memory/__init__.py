"""Running a graph in less memory: in chunks, and by computing values again."""
