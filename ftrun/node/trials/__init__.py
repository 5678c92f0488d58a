"""A short test of a few nodes together, for --node-check and the doctor."""
