"""Training state in memory, and how it becomes a checkpoint on disk."""
