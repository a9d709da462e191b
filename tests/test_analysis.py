"""Liveness."""

import ast
import textwrap

import pytest

from autofix.analysis.liveness import Liveness


def live_after_marker(body):
    function = ast.parse("def f():\n" + textwrap.indent(body, "    ")).body[0]
    marker = next(node for node in ast.walk(function) if isinstance(node, ast.Pass))
    return Liveness(function).after[marker]


@pytest.mark.parametrize(
    ("body", "live"),
    [
        ("pass\na = b\nreturn a", {"b"}),
        ("pass\nif c:\n    a = 1\nreturn a", {"a", "c"}),
        ("for i in r:\n    a = b\n    pass\n    b = i", {"i"}),
        ("while c:\n    t += 1\n    pass", {"c", "t"}),
        ("for i in r:\n    pass\n    if c:\n        break\n    a = 1\nreturn a", {"a", "c"}),
        ("pass\nreturn [a + b for a in s]", {"b", "s"}),
        ("def g():\n    return a\npass\nreturn g()", {"a", "g"}),
    ],
)
def test_liveness(body, live):
    assert live_after_marker(body) == live
