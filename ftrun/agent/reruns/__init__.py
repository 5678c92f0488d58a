"""Whether running the script again gives what an undisturbed run would have given."""
