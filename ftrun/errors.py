"""Exit codes, and the errors that end ftrun with one line instead of a traceback."""

EXIT_DONE = 0
EXIT_TRAINING_FAILED = 1
EXIT_USAGE = 2
EXIT_MACHINES_FAILED = 75  # EX_TEMPFAIL: a requeue may help
EXIT_SIGNAL_BASE = 128


class FtrunError(Exception):
    """An error that ends ftrun with its message and `exit_code`. The message names the cause and the fix."""

    exit_code = EXIT_TRAINING_FAILED


class UsageError(FtrunError):
    """The user's options or set-up are wrong, so trying again will not help."""

    exit_code = EXIT_USAGE


class MachineError(FtrunError):
    """The machines or the network have failed, so a requeue may help."""

    exit_code = EXIT_MACHINES_FAILED


class LaunchError(Exception):
    """A job that `ftrun.launch` ran did not succeed. `exit_code` is the command's; `rank` failed first, if any did."""

    def __init__(self, message: str, exit_code: int = EXIT_TRAINING_FAILED, rank: int | None = None) -> None:
        super().__init__(message)
        self.exit_code, self.rank = exit_code, rank
