"""Telling whole checkpoints from torn ones on disk, without torch."""
