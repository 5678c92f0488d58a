"""What the two trainings of scripts/gpu-check share: their notes, and a large state that shows any damage."""

import json
import os
import sys
import time
import zlib

import torch

RANK, GENERATION = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
BALLAST_MB, TIMEOUT_S = map(int, sys.argv[1:3])
_SHIFTS = 1 << 16

device = torch.device("cuda", RANK % torch.cuda.device_count())
torch.cuda.set_device(device)


def note(event, **fields):
    fields = {"event": event, "rank": RANK, "generation": GENERATION, "pid": os.getpid(), "at": time.time(), **fields}
    with open("notes.log", "a") as notes:
        notes.write(json.dumps(fields) + "\n")


def random_digest():
    return zlib.crc32(bytes(torch.get_rng_state().tolist() + torch.cuda.get_rng_state(device).tolist()))


class Ballast:
    """Random numbers, all of which change in each step. So a snapshot that mixes two steps matches neither."""

    def __init__(self):
        self._count = BALLAST_MB * 10**6 // 8
        numbers = torch.empty(self._count + _SHIFTS, dtype=torch.int64)
        self._source = numbers.random_(generator=torch.Generator().manual_seed(RANK)).to(device)
        self.numbers = self._of_step(0).clone()

    def _of_step(self, step):
        return self._source[step % _SHIFTS :][: self._count]

    def move_to(self, step):
        self.numbers.copy_(self._of_step(step))

    def is_whole_at(self, step):
        return torch.equal(self.numbers.cpu(), self._of_step(step).cpu())
