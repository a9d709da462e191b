"""Rewrites the tables that follow from the catalog and from corpus/expected.json."""

import re
from collections import Counter
from pathlib import Path

from autofix.corpus.baseline import read_baseline
from autofix.corpus.cases import find_cases
from autofix.rewrite.catalog import catalog

DOCS = Path(__file__).parent
CORPUS = DOCS.parent / "corpus"
FOLDERS = ("core", "field", "traps", "zoo")
SETTINGS = {
    "": "`export`",
    "[draw]": "`export`, with `--give-draw`",
    "[padded]": "`export`, padded",
    "[onnx]": "`onnx`",
    "[tvm,padded]": "`tvm`, padded",
    "[tensorrt,padded]": "`tensorrt`, padded",
    "[aoti]": "`aoti`",
    "[executorch]": "`executorch`",
    "[compile]": "`compile`",
}


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def patterns():
    return table(["Name", "What it does"], ([f"`{name}`", each.summary] for name, each in catalog().items()))


def results():
    baseline = read_baseline(CORPUS / "expected.json")

    def score(folder, label):
        entries = (baseline.get(case.name + label) for case in find_cases(CORPUS, [folder]))
        holds = Counter(entry["verdict"] in ("verified", "unchanged") for entry in entries if entry)
        return f"{holds[True]} of {holds.total()}" if holds else "not run"

    rows = [[title, *(score(folder, label) for folder in FOLDERS)] for label, title in SETTINGS.items()]
    return table(
        ["Target", *(f"`{folder}`" for folder in FOLDERS)], [row for row in rows if set(row[1:]) != {"not run"}]
    )


def zoo():
    baseline, rows = read_baseline(CORPUS / "expected.json"), []
    for case in find_cases(CORPUS, ["zoo"]):
        drawn, alone = (baseline.get(case.name + label, {"verdict": "not run"}) for label in ("[draw]", ""))
        remains = f"`` {drawn['blocker'].replace('|', chr(92) + '|')} ``" if "blocker" in drawn else ""
        rows.append(
            [f"`{case.name}`", drawn["verdict"], alone["verdict"], ", ".join(drawn.get("patterns", [])) or remains]
        )
    return table(["Architecture", "With `draw`", "Without", "Patterns, or what remains"], rows)


def pages():
    """Each page with its generated table up to date."""
    for name, make in {"patterns.md": patterns, "targets.md": results, "zoo.md": zoo}.items():
        before, after = re.split(r"(?<=<!-- generated -->\n).*(?=<!-- end -->)", (DOCS / name).read_text(), flags=re.S)
        yield DOCS / name, f"{before}\n{make()}\n\n{after}"


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text)
