"""The schedule, and timed passes in child processes. Knows only something that serves batches."""
