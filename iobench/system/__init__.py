"""The page cache, counters and limits of the machine: all that differs by platform."""
