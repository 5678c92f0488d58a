"""Python runs this before the script, because the agent puts this folder first on PYTHONPATH.

It takes itself out of the way, runs the sitecustomize that it hides, and starts the hook. The rank's interpreter
may be any Python 3, with or without ftrun, so the hook is loaded by path and uses the standard library alone.
"""

import os
import sys


def _load_hook(here: str) -> None:
    import importlib.machinery
    import types

    folder = os.path.join(os.path.dirname(here), "hook")
    hook = types.ModuleType("_ftrun_hook")
    hook.__path__, hook.__package__ = [folder], hook.__name__
    sys.modules[hook.__name__] = hook
    importlib.machinery.SourceFileLoader(hook.__name__, os.path.join(folder, "__init__.py")).exec_module(hook)


def _boot() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    sys.path_importer_cache.pop(here, None)
    if "PYTHONPATH" in os.environ:
        rest = [entry for entry in os.environ["PYTHONPATH"].split(os.pathsep) if entry != here]
        if rest:
            os.environ["PYTHONPATH"] = os.pathsep.join(rest)
        else:
            del os.environ["PYTHONPATH"]
    wiring = os.environ.pop("_FTRUN_HOOK", "")
    install = None
    if wiring and sys.hexversion >= 0x03080000:
        _load_hook(here)
        install = sys.modules["_ftrun_hook"].prepare(wiring)
    ourselves = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ourselves)
        if install:
            install()


_boot()
