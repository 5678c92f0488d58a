"""This machine: process trees, GPUs, rank output and health checks."""
