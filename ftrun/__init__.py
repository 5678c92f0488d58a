"""ftrun: a launcher for distributed PyTorch jobs that recovers from failures."""

from ftrun.errors import LaunchError

__version__ = "0.1.0"
__all__ = ["LaunchError", "launch"]

TYPE_CHECKING = False  # typing is slow to import, and every rank that uses ftrun.worker comes through here
if TYPE_CHECKING:
    from ftrun.launcher.library import launch
else:

    def __getattr__(name):
        if name != "launch":
            raise AttributeError(f"module 'ftrun' has no attribute {name!r}")
        from ftrun.launcher.library import launch

        return launch
