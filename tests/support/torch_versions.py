"""Marks for tests of what an older torch cannot do."""

import importlib.metadata

import pytest


def torch_version():
    return tuple(map(int, importlib.metadata.version("torch").split(".")[:2]))


def needs_torch(oldest, why):
    return pytest.mark.skipif(torch_version() < oldest, reason=f"needs torch {oldest[0]}.{oldest[1]}: {why}")


needs_gloos_recorder = needs_torch((2, 8), "an older one does not record gloo's collectives")
