"""Blockers in the forms that code review shows beside the source: GitHub annotations and SARIF."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from autofix.reporting.model import Blocker


def _message(blocker: Blocker) -> str:
    condition = f" ({blocker.expression})" if blocker.expression else ""
    remedy = f"`autofix fix` repairs it with {blocker.pattern}" if blocker.pattern else "No pattern fixes this"
    return f"{blocker.message}{condition}. {remedy}."


def _escaped(text: object, also: str = "") -> str:
    return "".join(f"%{ord(letter):02X}" if letter in "%\r\n" + also else letter for letter in str(text))


def github(blocker: Blocker) -> str:
    """One workflow command."""
    place = {"file": blocker.file, "line": blocker.line, "col": blocker.column, "endColumn": blocker.end_column}
    properties = {**place, "title": f"autofix: {blocker.kind}"}
    listed = ",".join(f"{name}={_escaped(value, ':,')}" for name, value in properties.items() if value)
    return f"::error {listed}::{_escaped(_message(blocker))}"


def sarif(blockers: Sequence[Blocker], job_file: str, version: str) -> dict[str, Any]:
    """Return the log. Code scanning rejects a result with no location, so such a one is put on the job's file."""
    rules = [{"id": kind} for kind in sorted({blocker.kind for blocker in blockers})]
    results = [
        {
            "ruleId": each.kind,
            "level": "error",
            "message": {"text": _literal(_message(each))},
            "locations": _locations(each, job_file),
        }
        for each in blockers
    ]
    tool = {"driver": {"name": "autofix", "version": version, "rules": rules}}
    return {
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "version": "2.1.0",
        "runs": [{"tool": tool, "columnKind": "unicodeCodePoints", "results": results}],
    }


def _literal(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _locations(blocker: Blocker, job_file: str) -> list[dict[str, Any]]:
    region = {"startLine": blocker.line or 1, "startColumn": blocker.column, "endColumn": blocker.end_column}
    place = {
        "artifactLocation": {"uri": quote(Path(blocker.file or job_file).as_posix(), errors="replace")},
        "region": {name: value for name, value in region.items() if value},
    }
    return [{"physicalLocation": place}]
