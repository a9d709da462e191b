"""Lets a script's exports write their files while it runs, and puts back what was there afterwards."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from autofix import scratch

JOURNAL = "lent.json"
"""On disk, so that the supervising process can put the files back if this one is killed."""


@contextlib.contextmanager
def lending() -> Iterator[Callable[[Any], None]]:
    """Yield a function that sets a file aside, with its external data, before the script writes to its path."""
    lent: dict[str, str | None] = {}
    with scratch.folder() as folder:

        def lend(file: Any) -> None:
            for name in (os.fspath(file), f"{os.fspath(file)}.data") if isinstance(file, str | os.PathLike) else ():
                path = Path(name).resolve()
                if str(path) in lent or (path.exists() and not path.is_file()):
                    continue
                aside = path.with_name(f".{path.name}.{os.getpid()}.kept") if path.exists() else None
                lent[str(path)] = str(aside) if aside else None
                (folder / "draft").write_text(json.dumps(lent))
                (folder / "draft").replace(folder / JOURNAL)
                if aside:
                    path.rename(aside)

        try:
            yield lend
        finally:
            put_back(folder)


def put_back(root: Path) -> None:
    for journal in root.rglob(JOURNAL):
        for path, aside in json.loads(journal.read_text()).items():
            if aside is None:
                Path(path).unlink(missing_ok=True)
            elif os.path.exists(aside):
                os.replace(aside, path)
        journal.unlink()
