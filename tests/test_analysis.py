"""Liveness and row independence."""

import ast
import textwrap

import pytest
import torch

from autofix.analysis.liveness import Liveness
from autofix.analysis.rows import why_rows_interact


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


@pytest.mark.parametrize(
    ("compute", "independent"),
    [
        (lambda x: x.softmax(1) @ torch.ones(4, 2), True),
        (lambda x: torch.nn.functional.layer_norm(x, (4,)), True),
        (lambda x: x.softmax(0), False),
        (lambda x: x.cumsum(0), False),
        (lambda x: x / len(x), False),
        (lambda x: torch.where(x.max() > 1e9, -x, x), False),
    ],
)
def test_row_independence(compute, independent):
    assert (why_rows_interact(compute, [(torch.randn(6, 4), 0)], 0) is None) == independent
