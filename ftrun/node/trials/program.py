"""The program that runs the trials, under the ranks' Python, which need not have ftrun.

It imports torch once and forks the ranks of each trial, since a collective that fails may hang or abort.
"""

import json
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

# On CPUs and on GPUs: enough to need many packets, and to take milliseconds.
_ELEMENTS = 1 << 18, 1 << 24
_MATRIX_ROWS = 256, 4096
_REPEATS = 6
_COUNTING_S = 60


class WrongProductError(ArithmeticError):
    pass


def _fastest_s(work: Callable[[], object]) -> float:
    """The shortest time of several runs. Other programs can only slow the work, so that says most about the machine."""
    times_s = []
    for _ in range(_REPEATS):
        began = time.perf_counter()
        work()
        times_s.append(time.perf_counter() - began)
    return min(times_s)


def _multiply(on_gpus: bool) -> float:
    """Check a matrix product, and return how long one takes."""
    import torch

    rows, device = _MATRIX_ROWS[on_gpus], "cuda" if on_gpus else "cpu"
    # Small whole numbers, so that any order of summing gives exactly the same.
    left, right = (torch.randint(-2, 3, (rows, rows)).double() for _ in range(2))
    vector = torch.randint(1, 100, (rows,)).double()
    factors = left.float().to(device), right.float().to(device)
    product = torch.matmul(*factors).cpu().double()
    # Computing the whole product again on the CPU would be slow. Multiplying both sides by a random vector is quick,
    # and a wrong entry still shows (Freivalds' check).
    if not torch.equal(product @ vector, left @ (right @ vector)):
        raise WrongProductError("a matrix product came out wrong")
    # Reading one entry makes the clock wait for the GPU.
    return _fastest_s(lambda: torch.matmul(*factors)[0, 0].item())


def _exchange(order: dict[str, Any], rank: int) -> float:
    """Check an all-reduce among the trial's ranks, and return how long one takes."""
    import torch
    import torch.distributed as dist

    size, on_gpus, timeout = order["size"], order["on_gpus"], timedelta(seconds=order["timeout_s"])
    store = dist.TCPStore(order["host"], order["port"], size, rank == 0, timeout)  # type: ignore[attr-defined, unused-ignore]
    dist.init_process_group("nccl" if on_gpus else "gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    values = torch.empty(_ELEMENTS[on_gpus], dtype=torch.int64, device="cuda" if on_gpus else "cpu")

    def add_up() -> None:
        dist.all_reduce(values.fill_(rank + 1))
        if not bool((values == size * (size + 1) // 2).all()):
            raise ArithmeticError("the sum is wrong")

    took_s = _fastest_s(add_up)
    dist.barrier()
    return took_s


def _take_part(order: dict[str, Any], local_rank: int) -> dict[str, Any]:
    import torch

    try:
        if order["on_gpus"]:
            os.environ["LOCAL_RANK"] = str(local_rank)  # from torch 2.15, NCCL goes by this and not by the device
            torch.cuda.set_device(local_rank)
        compute_s = _multiply(order["on_gpus"])
        return {"compute_s": compute_s, "exchange_s": _exchange(order, order["first_rank"] + local_rank)}
    except Exception as error:
        return {"error": _words(error), "is_own": isinstance(error, WrongProductError)}


def _start(work: Callable[[], dict[str, Any]], timeout_s: float) -> Callable[[], dict[str, Any]]:
    """Run `work` in a forked child. Returns a function that waits for its result."""
    hear, tell = os.pipe()
    if not (pid := os.fork()):
        try:
            signal.setitimer(signal.ITIMER_REAL, timeout_s)
            os.write(tell, json.dumps(work()).encode())
        finally:
            os._exit(0)
    os.close(tell)

    def result() -> dict[str, Any]:
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        silent = f"no result in {timeout_s:g} s" if code == -signal.SIGALRM else f"ended with code {code}"
        told = json.loads(os.read(hear, 8192) or "null")
        os.close(hear)
        return told or {"error": silent}

    return result


def _count_gpus() -> dict[str, Any]:
    """Count the GPUs. Call it in a child: it may start the GPU's runtime, which no later fork could then use."""
    import torch

    return {"gpus": torch.cuda.device_count() if torch.distributed.is_nccl_available() else 0}


def _trial(order: dict[str, Any]) -> dict[str, Any]:
    started = [_start(partial(_take_part, order, rank), order["timeout_s"]) for rank in range(order["ranks"])]
    results = [result() for result in started]
    for local_rank, result in enumerate(results):
        if order["on_gpus"] and "error" in result:
            result["error"] = f"GPU {local_rank}: {result['error']}"
    if failed := [result for result in results if "error" in result]:
        return max(failed, key=lambda result: result.get("is_own", False))
    return {name: max(result[name] for result in results) for name in results[0]}


def _words(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300].encode(errors="replace").decode()


def _serve(fd: int) -> None:
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # Slurm may send the ranks' signals to every process
        signal.signal(number, signal.SIG_IGN)
    with socket.socket(fileno=fd).makefile("rw") as line:
        try:
            import torch.distributed  # noqa: F401  (once, for all children)
        except Exception as error:
            print(json.dumps({"error": f"{sys.executable} cannot use torch: {_words(error)}"}), file=line, flush=True)
            return
        print(json.dumps(_start(_count_gpus, _COUNTING_S)()), file=line, flush=True)
        for order in map(json.loads, line):
            print(json.dumps(_trial(order)), file=line, flush=True)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
