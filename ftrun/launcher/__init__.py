"""What the user calls: the command, its options, the guard process and the Python API.

It also stands in for `torch.distributed.launcher`, and imports torch only when one of those names is used.
"""

from typing import TYPE_CHECKING

__all__ = ["LaunchConfig", "elastic_launch", "launch_agent"]

if TYPE_CHECKING:
    from ftrun.launcher.api import LaunchConfig, elastic_launch, launch_agent
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'ftrun.launcher' has no attribute {name!r}")
        from ftrun.launcher import api

        return getattr(api, name)
