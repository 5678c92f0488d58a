"""What a spare imports, which has seen no rank run: the libraries that the script names before it does anything."""

from __future__ import annotations

import ast
import itertools
import json
import os
import re
import sys
from importlib.machinery import PathFinder
from typing import Any

from ..imports import STANDARD, Origins, scene, stamp

_ARRANGES = re.compile(r"environ\[[^\]]*\]\s*\+?=[^=]|environ\.(setdefault|update|pop)|putenv|sys\.path|chdir|dotenv")
_INTERFERES = re.compile(r"sys\.(modules|meta_path)|setattr|patch|Config\(|warnings|signal\(|^[\w.]+\.\w+ = ", re.M)


def guessed(shunned: list[str]) -> dict[str, Any]:
    as_module = sys.argv[0] == "-m"
    script = os.path.abspath(sys.orig_argv[3].replace(".", os.sep) + ".py" if as_module else sys.argv[0])
    if not os.path.isfile(script):
        return {}
    now = scene(dict(os.environ))
    folder = os.getcwd() if as_module else os.path.dirname(os.path.realpath(script))
    now["path"] = ([] if os.environ.get("PYTHONSAFEPATH") else [folder]) + now["path"]
    now["argv"][0] = script if as_module else sys.argv[0]
    own_files = json.dumps({script: stamp(script)})
    with open(script, errors="replace") as file:
        source = file.read()
    names = _leading_imports(source, now["path"])
    if any(name.partition(".")[0] == "torch" for name in names) and not _ARRANGES.search(source):
        names.append("torch._dynamo")  # which every optimizer imports
    steps = [(name, 0) for name in itertools.takewhile(lambda name: name not in shunned, names)]
    return {"steps": steps, "scenes": [json.dumps(now)], "own_files": own_files}


def _runs(node: ast.stmt) -> bool:
    return not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _leading_imports(source: str, path: list[str]) -> list[str]:
    """`package:name` stands for `from package import name`."""
    names: list[str] = []
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import):
            wanted = [name.name for name in node.names]
        elif isinstance(node, ast.ImportFrom):
            wanted = [f"{'.' * node.level}{node.module}:{name.name}" for name in node.names]
        elif _ARRANGES.search(text := ast.unparse(node)) or (_runs(node) and _INTERFERES.search(text)):
            break
        else:
            continue
        for name in wanted:
            root = re.split("[.:]", name)[0]
            if root not in STANDARD:
                spec = PathFinder.find_spec(root, path)
                if not (spec and spec.origin and Origins().installed(root, spec.origin)):
                    return names  # the user's own module may arrange anything
                names.append(name)
    return names
