"""A reader who searches for a type's name finds one definition."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import npufit


def test_no_class_or_type_alias_is_defined_in_two_modules():
    root, homes = Path(npufit.__file__).parent, defaultdict(list)
    for path in root.rglob("*.py"):
        for statement in ast.parse(path.read_text("utf-8")).body:
            assigned = [ast.unparse(target) for target in getattr(statement, "targets", ())]
            for name in [statement.name] if isinstance(statement, ast.ClassDef) else assigned:
                if re.fullmatch(r"[A-Z]\w*[a-z]\w*", name):
                    homes[name].append(path.relative_to(root).as_posix())
    assert len(homes) > 100
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
