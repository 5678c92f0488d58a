"""Spares the tests' processes the garbage collector's walks over torch, which take a quarter of a short rank's time.

`scripts/test` has every Python of its environments import this as it starts. The hundreds of thousands of objects that
torch's import makes stay for good, yet they are searched for cycles again and again, and several times more on exit.
A process without torch is only collected less often.
"""

import gc
import sys


def _freeze_imports(phase, _, modules=sys.modules, get_frame=sys._getframe, freeze=gc.freeze, kept={}):  # noqa: B006
    """Its names are bound beforehand, since it also runs while Python takes its modules apart."""
    if phase != "start" or "torch" not in modules:
        return
    frame = get_frame()
    while frame and frame.f_code.co_name != "_find_and_load":
        frame = frame.f_back
    if frame:
        # Frozen variables are never collected. Python still releases those of a module that is held until the end,
        # so the script's files are flushed and its process groups destroyed.
        kept["script"] = modules.get("__main__")
        freeze()


gc.set_threshold(50_000)
gc.callbacks.append(_freeze_imports)
