import os
import subprocess
import sys
import time

from ftrun.node.accelerators.detect import detect_accelerators

GPUS = detect_accelerators(os.environ)

HOLD_A_GIBIBYTE = "import torch; x = torch.ones(1 << 28, device='cuda'); print(flush=True); input()"


def test_the_count_agrees_with_cuda():
    import torch

    assert GPUS.count() == torch.cuda.device_count()


def test_memory_is_held_until_the_rank_is_gone():
    gpus = GPUS.watch(1)
    with subprocess.Popen(
        [sys.executable, "-c", HOLD_A_GIBIBYTE], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as rank:
        assert rank.stdout.readline()
        gpus.note_users([rank.pid])
        assert [held.gpu for held in gpus.held()] == [gpus.label(0)]
        rank.kill()
    deadline = time.monotonic() + 60
    while held := gpus.held():
        assert time.monotonic() < deadline, held
        time.sleep(0.05)
    assert gpus.fault() is None
