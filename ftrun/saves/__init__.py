"""The user's checkpoints: seeing them saved, keeping the last whole one, and choosing the one to resume from.

ftrun does not work out from a folder's names what a job has saved. The hook in each rank tells it.

1. A rank reports each file that it is about to write, rename or delete, and its next step (`ftrun.ledger.Change`).
2. `log.py` turns those reports into saves. A save is what was written between two steps. It is under way until
   training moves on from it.
3. `follow.py` runs that log on a node. Before a rank destroys a file, it has `files/kept.py` keep the old version.
4. After a failure, `judge.py` compares the save that was under way with the saves before it. If it falls short,
   `files/repairs.py` undoes it, file by file. `choose.py` then picks the newest whole save to resume from.

Names matter only for files that no hook saw being written (`discover.py`), and `verify/` reads a file's own format.
`folder.py` has what ftrun stores about a folder, and `owner.py` keeps two jobs from repairing each other's saves.
"""
