"""The store that outlives any node."""
