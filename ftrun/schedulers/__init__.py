"""What starts the agents, and what it can tell ftrun."""
