"""Loops that look at their neighbours: a window of the latest items, or the next entry unless there is none."""

import textwrap

import pytest
import torch
from support import job_for, verified

import autofix

pytestmark = pytest.mark.breadth

BODIES = {
    "a deque whose length is a setting": (
        """
        recent, out = collections.deque([x[0], x[0]], maxlen=self.linear.in_features - 2), []
        for value in x:
            recent.append(value)
            out.append(sum(weight * item for weight, item in zip((1, 10), recent)))
        return torch.stack(out)
        """,
        [11, 21, 42],
    ),
    "a slice of the last items": (
        """
        out = [x[0], x[0]]
        for value in x:
            out.append(torch.stack(out[-2:]).sum() + value)
        return torch.stack(out)
        """,
        [1, 1, 3, 6, 13],
    ),
    "a number in place of the next entry": (
        """
        place = x.argmax().item()
        following = -1 if place == x.shape[0] - 1 or x[place] < 0 else x[place + 1]
        return x * following
        """,
        [-1, -2, -4],
    ),
    "a number in place of the next row": (
        """
        rows, place = torch.stack([x, -x], 1), x.argmax().item()
        following = rows[place + 1] if place < x.shape[0] - 1 else 0.5
        return rows[place] + 2 * following
        """,
        [5, -3],
    ),
}


def job_of(load, body):
    source = "def forward(self, x):" + textwrap.indent(textwrap.dedent(body), "    ")
    return job_for(load, source, "torch.tensor([3.0, 5, 1, 2])", "({0: n},)")


@pytest.mark.parametrize(("body", "expected"), BODIES.values(), ids=BODIES)
def test_repair_keeps_the_value(load, body, expected):
    fixed = autofix.repair(**job_of(load, body), examples=8)
    for run in (fixed, verified(fixed)):
        assert run(torch.tensor([1.0, 2, 4])).tolist() == expected


def test_layers_of_two_inputs_take_any_number_of_selected_rows(load):
    source = """
        def forward(self, x):
            kept = x[x[:, 0] > 0]
            return self.pair(kept, kept[:, :2]), self.cosine(kept, x[:1])
        """
    job = job_for(
        load, source, "torch.randn(5, 4)", "({0: n},)", "pair=nn.Bilinear(4, 2, 3), cosine=nn.CosineSimilarity()"
    )
    program = verified(autofix.repair(**job, select=["pinning-operators"], examples=8))
    for signs in ([-1, -1], [-1, 1], [1, 1]):
        x = torch.rand(2, 4) * torch.tensor(signs)[:, None]
        torch.testing.assert_close(program(x), job["mod"](x))
