import os
from types import SimpleNamespace

import pytest

from ftrun import memfd


@pytest.mark.parametrize("glibc", ["new", "old"])
def test_an_anonymous_file_needs_nothing_that_condas_python_or_an_old_glibc_lacks(monkeypatch, glibc):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    if glibc == "old":
        monkeypatch.setattr(memfd, "_libc", SimpleNamespace(syscall=memfd._libc.syscall))
    with open(memfd.create("sample"), "w+b") as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}").startswith("/memfd:sample")
        assert not os.get_inheritable(file.fileno())
