"""The real command, with the deadlines that no option sets cut short: `job.start(..., short_deadlines=True)`."""

import os
import sys
from dataclasses import replace

from ftrun.errors import FtrunError
from ftrun.launcher.options import cli
from ftrun.launcher.running import run
from ftrun.settings import Deadlines
from ftrun.text import say

# In the same order as the real ones, and still several pulses long, so that a busy machine passes for healthy.
SHORT = Deadlines(suspicious_s=4, proof_s=12, lagging_mount_s=2, stale_mount_s=6, lingering_s=3, kill_s=8)

if __name__ == "__main__":
    try:
        sys.exit(run(replace(cli.parse(sys.argv[1:], os.environ), deadlines=SHORT)))
    except FtrunError as error:
        say(str(error))
        sys.exit(error.exit_code)
