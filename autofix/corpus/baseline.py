"""The stored results of a corpus, and how a new result stands against them."""

from __future__ import annotations

import difflib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autofix.errors import InputError

FORMAT_VERSION = 1
FILE = "expected.json"
VERDICTS = ("unchanged", "verified", "inconclusive", "refused")
"""From best to worst. Any other outcome (wrong, crashed, timeout, error) always fails, and is never stored."""
Entry = dict[str, Any]


@dataclass
class CaseResult:
    name: str
    """With the label of its settings."""
    verdict: str
    patterns: list[str] = field(default_factory=list)
    blocker: str = ""
    """For a refusal, the construct that remains."""
    detail: str = ""
    patch: str | None = None
    """None if it touches installed files, whose text is not the corpus's to keep."""
    seconds: float = 0.0
    cost: float | None = None
    """The repair's time, in exports and decompositions of the repaired model."""
    change: str = ""
    failed: bool = False

    def entry(self) -> Entry:
        return {"verdict": self.verdict, "patterns": self.patterns} | (
            {"blocker": self.blocker} if self.blocker else {}
        )


def read_baseline(path: Path) -> dict[str, Entry]:
    if not path.exists():
        return {}
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        version, cases = stored["version"], stored["cases"]
        is_newer = version > FORMAT_VERSION
        if not is_newer and not all(entry["verdict"] in VERDICTS for entry in cases.values()):
            raise ValueError("a verdict is unknown")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a baseline of autofix: {type(error).__name__}: {error}") from None
    if is_newer:
        raise InputError(f"{path} has version {version}, and was written by a newer autofix")
    return dict(cases)


def baseline_text(cases: dict[str, Entry]) -> str:
    rows = ",\n".join(f"    {json.dumps(name)}: {json.dumps(cases[name])}" for name in sorted(cases))
    return f'{{\n  "version": {FORMAT_VERSION},\n  "cases": {{\n{rows}\n  }}\n}}\n'


def compare(result: CaseResult, expected: Entry | None, snapshot: Path) -> None:
    """Fill in `change` and `failed`."""
    if result.verdict not in VERDICTS:
        result.change, result.failed = result.verdict, True
    elif expected is None:
        result.change, result.failed = "new", result.verdict not in VERDICTS[:2]
    elif VERDICTS.index(result.verdict) > VERDICTS.index(expected["verdict"]):
        result.change, result.failed = f"worse: was {expected['verdict']}", True
    elif result.verdict != expected["verdict"]:
        result.change = (
            "now exports by itself" if result.verdict == "unchanged" else f"better: was {expected['verdict']}"
        )
    elif result.patch is not None and snapshot.is_file() and (stored := snapshot.read_bytes().decode()) != result.patch:
        result.change, result.failed = "the patch differs from its snapshot", True
        result.detail = "".join(difflib.unified_diff(stored.splitlines(True), result.patch.splitlines(True), n=1))
    elif result.patterns != expected.get("patterns", []):
        result.change = f"other patterns: was {', '.join(expected.get('patterns', []))}"
