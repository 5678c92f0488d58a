"""What agents decide. Nothing in here reads a clock, a file or a socket. Start at states.py."""
