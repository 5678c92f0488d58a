"""Real training on four hosts of its own, under real faults. scripts/chaos runs it."""
