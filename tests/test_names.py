"""A type's name means one thing throughout the source, so that a search for it finds only that thing."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import gpuwatch

SOURCE = Path(gpuwatch.__file__).parent


def type_names(source):
    """The module's classes and type aliases. A type variable belongs to its signature, and is left out."""
    for node in ast.parse(source).body:
        if isinstance(node, ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign) and "TypeVar" not in ast.unparse(node.value):
            yield from re.findall(r"^_?[A-Z][a-z]\w*$", ast.unparse(node.targets[0]))


def shared_names(sources):
    """Private names may repeat, as each detector's `_State` does, but not once any module exports that name."""
    defined = defaultdict(list)
    for path, source in sources.items():
        for name in type_names(source):
            defined[name.lstrip("_")].append((name, path))
    return {
        word: sorted(path for _, path in places)
        for word, places in defined.items()
        if len(places) > 1 and any(name == word for name, _ in places)
    }


def test_no_two_types_share_a_name():
    sources = {str(path.relative_to(SOURCE)): path.read_text() for path in SOURCE.rglob("*.py")}
    assert "Alert" in type_names(sources["model/finding.py"])
    assert shared_names(sources) == {}


def test_a_shared_name_is_found():
    sources = {
        "a.py": "class Job: ...\nclass _State: ...\nLine = str",
        "b.py": "class _Job: ...\nclass _State: ...\nclass Line: ...",
    }
    assert shared_names(sources) == {"Job": ["a.py", "b.py"], "Line": ["a.py", "b.py"]}
