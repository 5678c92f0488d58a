"""Every link, move and copy that ftrun makes among the user's files."""
