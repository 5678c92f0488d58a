"""What happened and why, written and read back."""
