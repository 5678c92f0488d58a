"""The program that does the all-reduces, under the ranks' Python, which need not have ftrun.

It imports torch once and forks the ranks of each trial, since a collective that fails may hang or abort.
"""

import json
import os
import signal
import socket
import sys
from datetime import timedelta
from typing import Any

_ELEMENTS = 1 << 18  # enough to need many packets


def _take_part(order: dict[str, Any], local_rank: int) -> None:
    import torch
    import torch.distributed as dist

    rank, size, timeout = order["first_rank"] + local_rank, order["size"], timedelta(seconds=order["timeout_s"])
    if order["on_gpus"]:
        torch.cuda.set_device(local_rank)
    store = dist.TCPStore(order["host"], order["port"], size, rank == 0, timeout)  # type: ignore[attr-defined, unused-ignore]
    dist.init_process_group(
        "nccl" if order["on_gpus"] else "gloo", store=store, rank=rank, world_size=size, timeout=timeout
    )
    values = torch.full([_ELEMENTS], rank + 1, dtype=torch.int64, device="cuda" if order["on_gpus"] else "cpu")
    dist.all_reduce(values)
    if not bool((values == size * (size + 1) // 2).all()):
        raise ArithmeticError("the sum is wrong")
    dist.barrier()


def _trial(order: dict[str, Any], ranks: int) -> str:
    """What went wrong, if anything."""
    started = []
    for local_rank in range(ranks):
        hear, tell = os.pipe()
        if not (pid := os.fork()):
            signal.setitimer(signal.ITIMER_REAL, order["timeout_s"])
            try:
                _take_part(order, local_rank)
                os._exit(0)
            except BaseException as error:
                os.write(tell, _words(error).encode())
            finally:
                os._exit(1)
        os.close(tell)
        started.append((pid, hear))
    errors = []
    for local_rank, (pid, hear) in enumerate(started):
        if code := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
            silent = f"no result in {order['timeout_s']:g} s" if code == -signal.SIGALRM else f"ended with code {code}"
            errors.append(f"GPU {local_rank}: " * order["on_gpus"] + (os.read(hear, 4096).decode() or silent))
        os.close(hear)
    return next(iter(errors), "")


def _words(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300].encode(errors="replace").decode()


def _serve(fd: int) -> None:
    with socket.socket(fileno=fd).makefile("rw") as line:
        try:
            import torch.distributed

            gpus = torch.cuda.device_count() if torch.distributed.is_nccl_available() else 0
        except Exception as error:
            print(json.dumps({"error": f"{sys.executable} cannot use torch: {_words(error)}"}), file=line, flush=True)
            return
        print(json.dumps({"gpus": gpus}), file=line, flush=True)
        for order in map(json.loads, line):
            print(json.dumps({"error": _trial(order, gpus if order["on_gpus"] else 1)}), file=line, flush=True)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
