"""The results of a corpus run as a table, as JSON and as JUnit XML."""

from __future__ import annotations

import re
import statistics
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any
from xml.etree import ElementTree

from autofix.corpus.baseline import CaseResult

FORMAT_VERSION = 1
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def table(results: Sequence[CaseResult]) -> str:
    width = max((len(result.name) for result in results), default=4)
    rows = [f"{'Case':{width}}  {'Verdict':12} Seconds  Patterns, or what remains"]
    for result in results:
        remark = (", ".join(result.patterns) or result.blocker) + f"  ({result.change})" * bool(result.change)
        rows.append(f"{result.name:{width}}  {result.verdict:12} {result.seconds:7.0f}  {remark.strip()}".rstrip())
    for result in (each for each in results if each.failed):
        rows += ["", f"FAILED {result.name}: {result.change}", textwrap.indent(result.detail.rstrip(), "  ")]
    return "\n".join([*rows, "", summary(results)])


def summary(results: Sequence[CaseResult]) -> str:
    counts = ", ".join(f"{count} {verdict}" for verdict, count in Counter(r.verdict for r in results).most_common())
    costs = [result.cost for result in results if result.cost]
    median = f"; the median repair costs {statistics.median(costs):.1f}x one export" if costs else ""
    return f"{len(results)} cases: {counts or 'none run'}; {sum(result.failed for result in results)} failed{median}"


def as_json(results: Sequence[CaseResult]) -> dict[str, Any]:
    return {"version": FORMAT_VERSION, "cases": [asdict(result) for result in results]}


def as_junit(results: Sequence[CaseResult]) -> bytes:
    counts = {"tests": len(results), "failures": sum(result.failed for result in results), "errors": 0}
    suite = ElementTree.Element("testsuite", {key: str(count) for key, count in counts.items()}, name="autofix")
    for result in results:
        name, detail = (_NOT_XML.sub("?", text) for text in (result.name, result.detail))
        case = ElementTree.SubElement(suite, "testcase", classname="corpus", name=name, time=str(result.seconds))
        if result.failed:
            ElementTree.SubElement(case, "failure", message=result.change).text = detail
    return bytes(ElementTree.tostring(suite, encoding="utf-8", xml_declaration=True))
