"""The parts of the Checkpointer that run in a rank."""
