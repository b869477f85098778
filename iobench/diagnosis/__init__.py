"""Why loading is slow, and what to change."""
