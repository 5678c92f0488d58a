"""Exit codes, and the errors that end ftrun with one line instead of a traceback."""

EXIT_DONE = 0
EXIT_TRAINING_FAILED = 1
EXIT_USAGE = 2
EXIT_MACHINES_FAILED = 75  # EX_TEMPFAIL: a requeue may help
EXIT_SIGNAL_BASE = 128


class FtrunError(Exception):
    """Its message names the cause and the fix."""

    exit_code: int


class UsageError(FtrunError):
    exit_code = EXIT_USAGE


class MachineError(FtrunError):
    exit_code = EXIT_MACHINES_FAILED
