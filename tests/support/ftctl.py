"""The real ftctl command, run where a test's job runs."""

import json
import subprocess
import sys
from pathlib import Path


def ftctl(job, *args, code=0, cwd=None):
    command = [sys.executable, "-m", "ftrun.ctl", *map(str, args)]
    done = subprocess.run(command, cwd=cwd or job.home, env=job.env, capture_output=True, text=True)
    assert done.returncode == code and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done.stdout + done.stderr


def status(job, *args):
    return json.loads(ftctl(job, "status", "--json", *args))


def member_of(node, story):
    return next(each["member"] for each in story["nodes"] if f"-{node.agent_pid}-" in each["member"])


def report(job, *args):
    """The path of the page."""
    return Path(ftctl(job, "report", *args).strip().removeprefix("wrote "))
