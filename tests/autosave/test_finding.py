"""Finding the loops that train."""

import ast
import importlib.util
import os
from pathlib import Path

from ftrun.worker.hook.finding import Finder


def test_in_a_whole_framework_among_the_users_files_only_what_trains_is_found():
    root = Path(importlib.util.find_spec("transformers").origin).parent
    finder = Finder(lambda it: Path(it).read_bytes() if it.startswith(str(root)) and os.path.isfile(it) else None)
    candidates = [path.name for path in root.glob("*.py") if finder.may_train(str(path))]
    assert "trainer.py" in candidates and len(candidates) < 5
    text = (root / "trainer.py").read_text()
    loops = finder.training_loops(ast.parse(text), str(root / "trainer.py"))
    assert any("self.training_step(" in ast.unparse(loop) for loop in loops) and len(loops) < 5
