"""File systems at out/ for one node, each in a namespace that ends with the node."""

import os
import shutil
import subprocess

import pytest
from support.slurm import need_namespaces

_ISOLATED = "unshare", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"
# Loaded into bindfs, and so beneath the mount: opens wait, and writes are stamped by a clock that is off.
LAG = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

int open64(const char *path, int flags, int mode) {
    usleep(1000 * atoi(getenv("OPEN_MS")));
    return ((int (*)(const char *, int, int))dlsym(RTLD_NEXT, "open64"))(path, flags, mode);
}

ssize_t pwrite64(int fd, const void *data, size_t size, off64_t at) {
    ssize_t done = ((ssize_t (*)(int, const void *, size_t, off64_t))dlsym(RTLD_NEXT, "pwrite64"))(fd, data, size, at);
    struct timespec times[2];
    clock_gettime(CLOCK_REALTIME, times);
    times[0].tv_sec += atoi(getenv("SKEW_S"));
    times[1] = times[0];
    futimens(fd, times);
    return done;
}
"""


@pytest.fixture(scope="session")
def lag(tmp_path_factory):
    if not (shutil.which("bindfs") and shutil.which("cc") and os.path.exists("/dev/fuse")):
        pytest.skip("needs bindfs, FUSE and a C compiler")
    library = tmp_path_factory.mktemp("lag") / "lag.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, "-xc", "-", "-ldl"], input=LAG, text=True, check=True)
    return library


def lagging(lag, *options, open_ms=0, skew_s=0, disk="disk"):
    """The wrapper for a node that sees `disk` through FUSE."""
    need_namespaces()
    bindfs = f"LD_PRELOAD={lag} OPEN_MS={open_ms} SKEW_S={skew_s} bindfs --multithreaded {' '.join(options)}"
    return *_ISOLATED, "sh", "-c", f'{bindfs} {disk} out && "$@"', "sh"


def nearly_full(room_bytes):
    """The wrapper for a node whose out/ has so much free space. What is there afterwards is left for the test."""
    need_namespaces()
    steps = f"""
        mkdir -p small && mount -t tmpfs -o size=$(({room_bytes} + $(du -sB1 out | cut -f1))) tmpfs small &&
        cp -a out/. small && mount --bind small out || exit 99
        "$@"; code=$?
        umount out && rm -r out && cp -a small out && exit $code
    """
    return *_ISOLATED, "sh", "-c", steps, "sh"
