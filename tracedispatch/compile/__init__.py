"""From a graph to an executable: passes, groups, kernel selection, tuning and the kernel cache."""
