"""Every line that moves, replaces or keeps a file of the user's."""
