"""One launch of this node's ranks, from their start to the evidence of how they ended."""
