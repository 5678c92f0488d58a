"""Jobs that wait for their standbys, and small libraries that are installed for them alone."""

import os
import textwrap

import pytest
from support.jobs import PATIENCE_S

# Slow enough to be worth a standby. AT tells whether it was imported before the script began.
LIBRARY = "import os, sys, time\nAT = time.time()\ntime.sleep(0.12)\n"
HEAD = "BEGAN, seen = time.time(), None\n"
TAIL = """
from ftrun.worker import heartbeat
note("ready", seen=seen, warm=[name for name, each in sys.modules.copy().items()
                               if name in LIBRARIES and getattr(each, "AT", BEGAN) < BEGAN])
heartbeat()
while not os.path.exists("finish"):
    if RANK == 0 and os.path.exists(f"crash-{GENERATION}"):
        os._exit(3)
    time.sleep(0.05)
"""


class Parking:
    def __init__(self, job):
        self.job, self.site, self._libraries = job, job.home / "site-packages", []
        self.site.mkdir()
        job.env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(self.site), job.env.get("PYTHONPATH")]))
        job.env["PYTHONDONTWRITEBYTECODE"] = "1"  # an edit within the second would go unseen by Python itself
        job.env["FTRUN_STANDBY_IMPORT"] = "lib,risky,later"
        self.install("lib")

    def install(self, name, body=""):
        self._libraries.append(name)
        (self.site / f"{name}.py").write_text(LIBRARY + textwrap.dedent(body))

    def script(self, body="import lib"):
        """It may leave what it saw in `seen`, and then trains until it is told to crash or to finish."""
        return self.job.script(f"LIBRARIES = {self._libraries}\n{HEAD}{textwrap.dedent(body)}\n{TAIL}")

    def start(self, body="import lib", *options, **how):
        return self.job.start(*options, self.script(body), **how)

    def events(self, state, count=1, **matching):
        def found():
            return self.job.journal("standby", state=state, **matching)

        self.job.until(lambda: len(found()) >= count, f"{count} standbys to be {state}")
        return found()

    def parked(self, count=1, generation=0):
        return [each["pid"] for each in self.events("parked", count, generation=generation)]

    def parked_with_all(self, count=1, patience_s=PATIENCE_S):
        """On a busy machine, a pause in the imports gets earlier ones parked. The scripts import `lib` last."""

        def found():
            ready_at = min((note["at"] for note in self.job.notes("ready")), default=float("inf"))
            last = {event["local_rank"]: event for event in self.job.journal("standby", state="parked")}
            have_all = all(event["at"] > ready_at and "lib" in event["libraries"] for event in last.values())
            return len(last) == count and have_all and last

        return [event["pid"] for event in self.job.until(found, "standbys with every import", patience_s).values()]

    def ready(self, generation, rank=0):
        return self.job.until(lambda: self.job.notes("ready", generation=generation, rank=rank), "the rank")[0]

    def restart(self, generation=0):
        """Crash that generation, and return what rank 0 noted when it next got going."""
        self.ready(generation)
        self.job.touch(f"crash-{generation}")

        def later():
            return [note for note in self.job.notes("ready", rank=0) if note["generation"] > generation]

        return self.job.until(later, "the rank")[0]


@pytest.fixture
def parking(job):
    return Parking(job)
