"""The script of a rank that runs a function: `python call.py FOLDER LOCAL_RANK [more arguments]`.

It is run by path, and needs only the standard library.
"""

import os
import pickle
import sys
from multiprocessing import spawn
from string import Template

CALL_FILE = "call.pickle"
LOADING_MAIN = "_FTRUN_LOADING_MAIN"


def result_file(folder: str, generation: object, rank: object) -> str:
    return os.path.join(folder, f"result-{generation}-{rank}.pickle")


def _main(folder: str, local_rank: str, *more_arguments: str) -> None:
    # The function may change the environment.
    result_path = result_file(folder, os.environ["FTRUN_GENERATION"], os.environ["RANK"])
    with open(os.path.join(folder, CALL_FILE), "rb") as file:
        caller = pickle.load(file)
        caller["sys_argv"] += more_arguments
        os.environ[LOADING_MAIN] = "1"
        spawn.prepare(caller)  # the caller's sys.path, and its main module under another name
        del os.environ[LOADING_MAIN]
        function, args = pickle.load(file)
    if caller["templates"]:
        args = [Template(word).safe_substitute(local_rank=local_rank) if type(word) is str else word for word in args]
    result = function(*args)
    with open(result_path, "wb") as file:
        pickle.dump(result, file)


if __name__ == "__main__":
    _main(*sys.argv[1:])
