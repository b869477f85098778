"""Byte ranges, the chunk grid and the per-process caches of handles. Knows no format."""
