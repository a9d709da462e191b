"""Rewrites the tables that follow from the catalog and from corpus/expected.json."""

import re
from collections import Counter
from pathlib import Path

from autofix.corpus.baseline import read_baseline
from autofix.corpus.cases import find_cases
from autofix.rewrite.catalog import catalog

DOCS = Path(__file__).parent
CORPUS = DOCS.parent / "corpus"
FOLDERS = ("core", "field", "traps", "chunks", "zoo")
SYMPTOMS = {
    '"Could not guard on data-dependent expression", at an `if` or an `assert`': ("branches",),
    '"Your code specialized it to be a constant", or the same guard error, at a loop': ("batched", "scans", "loops"),
    "Either error, at `tolist`, `split`, `pad_sequence` or another list of dynamic length": ("ragged", "lists"),
    '"Constraints violated", or a program that refuses a valid size': ("sizes", "operators", "dims"),
    "An error inside `torch.cond`, `while_loop` or `scan`": ("regions",),
    "An error at a cache, a log line or an assignment to `self`": ("state",),
    "An error in numpy or a recurrent layer": ("libraries",),
    "A back end rejects the program, or sizes must not depend on data": ("backends", "ranks", "padded"),
}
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
    families = {name: type(each).__module__.split(".")[-2] for name, each in catalog().items()}
    assert set(families.values()) == {family for group in SYMPTOMS.values() for family in group}
    sections = []
    for symptom, group in SYMPTOMS.items():
        rows = ([f"`{name}`", each.summary] for name, each in catalog().items() if families[name] in group)
        sections.append(f"## {symptom}\n\n{table(['Name', 'What it does'], rows)}")
    return "\n\n".join(sections)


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
    """Each page with its generated tables up to date."""
    for name, makers in {"patterns.md": [patterns], "results.md": [results, zoo]}.items():
        first, *others = re.split(r"<!-- generated -->.*?<!-- end -->", (DOCS / name).read_text(), flags=re.S)
        tables = (f"<!-- generated -->\n\n{make()}\n\n<!-- end -->" for make in makers)
        yield DOCS / name, first + "".join(table + after for table, after in zip(tables, others, strict=True))


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text)
