"""Many comparisons, one table: a grid of runs over worker processes, kept as one small file a run."""
