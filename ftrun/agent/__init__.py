"""The process on each node: its loop, one object for each generation, and what it reports."""
