"""--autosave: an adapter for each framework, and what they share."""
