"""Telling what happens: on the console, in the journal, as metrics and to --on-event."""
