"""Finding checkpoints and judging them. Nothing in here changes a file."""
