"""Finds the cases in a folder, and says how they are to be run. It imports neither torch nor any case."""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from autofix.errors import InputError


@dataclass(frozen=True)
class Settings:
    target: str | None = None
    """None leaves it to each case's TARGET."""
    sizes: str = "exact"
    give_draw: bool = False
    examples: int | None = None
    seed: int = 0
    timeout: float = 400

    @property
    def label(self) -> str:
        """What sets these results apart in the baseline."""
        parts = [self.target, self.sizes if self.sizes != "exact" else None, "draw" if self.give_draw else None]
        return f"[{','.join(filter(None, parts))}]" if any(parts) else ""


@dataclass(frozen=True)
class CaseFile:
    name: str
    path: Path
    root: Path

    @property
    def counterexamples(self) -> Path:
        return self.root / "counterexamples" / self.name

    def snapshot(self, settings: Settings) -> Path:
        return self.root / "snapshots" / f"{self.name}{settings.label}.diff"


def find_cases(root: Path, names: Collection[str] = ()) -> list[CaseFile]:
    """The files that define `build`. `names` are cases or subfolders to keep."""
    if not root.is_dir():
        raise InputError(f"{root} is not a folder")
    root = root.resolve()
    paths = [path for path in sorted(root.rglob("*.py")) if _is_case(path, root)]
    counts = Counter(path.stem for path in paths)
    cases = [
        CaseFile(path.stem if counts[path.stem] == 1 else path.relative_to(root).with_suffix("").as_posix(), path, root)
        for path in paths
    ]
    if not cases:
        raise InputError(f"{root} holds no case: no .py file there defines build()")
    labels = {case: {case.name, *case.path.relative_to(root).parts[:-1]} for case in cases}
    if unknown := set(names).difference(*labels.values()):
        raise InputError(f"{root} has no case or subfolder named {min(unknown)!r}")
    return [case for case in cases if not names or labels[case] & set(names)]


def _is_case(path: Path, root: Path) -> bool:
    if any(part.startswith(("_", ".")) for part in path.relative_to(root).parts):
        return False
    try:
        body = ast.parse(path.read_bytes()).body
    except (SyntaxError, ValueError):
        return b"def build" in path.read_bytes()  # it then fails as a case, rather than vanishing
    return any(isinstance(node, ast.FunctionDef) and node.name == "build" for node in body)


def shard(cases: list[CaseFile], text: str) -> list[CaseFile]:
    found = re.fullmatch(r"(\d+)/(\d+)", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise InputError(f"--shard takes I/N with I from 1 to N, such as 2/4; got {text!r}")
    return cases[int(found[1]) - 1 :: int(found[2])]
