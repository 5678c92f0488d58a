"""ftrun: a launcher for distributed PyTorch jobs that recovers from failures."""

__version__ = "0.1.0"
