"""From what the user typed to checked Settings."""
