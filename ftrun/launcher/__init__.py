"""The command line, the settings and the agent: what wires the other parts together."""
