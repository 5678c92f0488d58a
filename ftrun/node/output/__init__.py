"""Carrying the ranks' output to the console and to files."""
