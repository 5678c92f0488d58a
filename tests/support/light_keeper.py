"""Lets the keeper have torch's real store without the rest of torch, in a quarter of the time.

`scripts/test` has each keeper import this as it starts. tests/conftest.py names the tests that go without it.
"""

import importlib.util
import sys
import types


def _compiled_class(name):
    if name != "TCPStore":
        raise AttributeError(name)
    compiled = importlib.import_module("torch._C")
    compiled._c10d_init()
    return compiled._distributed_c10d.TCPStore


sys.modules["torch"] = importlib.util.module_from_spec(importlib.util.find_spec("torch"))  # which is never run
sys.modules["torch.distributed"] = types.ModuleType("torch.distributed")
sys.modules["torch.distributed"].__getattr__ = _compiled_class
