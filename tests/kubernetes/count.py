"""Two ranks that count in step, save and resume. It does without torch, whose import takes minutes when emulated."""

import json
import os
import pickle
import socket
import time
import zipfile
from contextlib import suppress

RANK, MASTER = int(os.environ["RANK"]), (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))


def note(event, **fields):
    with open("notes.log", "a") as notes:
        notes.write(json.dumps({"event": event, "at": time.time(), **fields}) + "\n")


def meet():
    if RANK == 0:
        return socket.create_server(MASTER).accept()[0]
    while True:
        with suppress(ConnectionRefusedError):
            return socket.create_connection(MASTER)
        time.sleep(0.2)


def main():
    peer, step = meet(), 0
    if path := os.environ["FTRUN_RESUME_FROM"]:
        step = pickle.loads(zipfile.ZipFile(path).read("archive/data.pkl"))["step"]
    note("resumed", step=step, rank=RANK, pid=os.getpid())
    while True:
        peer.sendall(ours := bytes([os.path.exists("finish")]))
        if not (theirs := peer.recv(1)):
            raise ConnectionError("Connection closed by peer")
        if any(ours + theirs):
            return
        step += 1
        if RANK == 0 and step % 10 == 0:
            with zipfile.ZipFile(f"checkpoints/run/step-{step}.pt", "w") as archive:
                archive.writestr("archive/data.pkl", pickle.dumps({"step": step, "model": {}, "optimizer": {}}, 2))
                archive.writestr("archive/version", "3")
            note("saved", step=step)
        time.sleep(0.3)


if __name__ == "__main__":
    main()
