"""How a benchmark follows its ranks, whichever launcher started them."""

import json
import os
import signal
import time

_BORN = time.time()
signal.signal(signal.SIGUSR1, lambda *_: time.sleep(3600))  # the benchmark's way to make a rank hang


def note_step(step: int, took_s: float = 0.0) -> None:
    who = {"rank": int(os.environ["RANK"]), "node": os.environ["TEST_NODE"], "pid": os.getpid(), "born": _BORN}
    with open("notes.log", "a") as notes:
        notes.write(json.dumps({"event": "step", "step": step, "took_s": took_s, "at": time.time(), **who}) + "\n")
