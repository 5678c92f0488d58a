"""The store that one of the agents serves, for the c10d and static command lines."""
