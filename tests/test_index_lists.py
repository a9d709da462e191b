"""Anchor boxes, edges and spans, which Python builds in loops over dynamic ranges and fixed items."""

import pytest
import torch
from support import job_for, patterns_of, verified

import autofix

IMAGE = "torch.randn(6, 10)", "({0: n, 1: m},)", "steps=[2, 4], ratios=[[2], [2, 3.5]]"
BODIES = {
    "levels and ratios": """
        boxes = []
        for level, step in enumerate(self.steps):
            for i, j in itertools.product(range(x.shape[0] // step + 1), repeat=2):
                across, down = (j + 0.5) * step / x.shape[1], (i + 0.5) * step / x.shape[0]
                boxes += [across, down, step]
                for ratio in self.ratios[level]:
                    boxes += [across, down, step * math.sqrt(ratio)]
        return torch.Tensor(boxes).view(-1, 3)
    """,
    "rows, and a number between the loops": """
        boxes = []
        for i in range(x.shape[0]):
            side = self.steps[0] * 3
            for j in range(x.shape[1]):
                for ratio in self.ratios[1]:
                    boxes.append((j * side, i * side, side * ratio))
        return torch.tensor(boxes, dtype=torch.float32)
    """,
    "several centres in a cell": """
        boxes = []
        for i, j in itertools.product(range(x.shape[0]), range(x.shape[1])):
            across = [each * 2 for each in [j + 0.25, j + 0.75]]
            for down, centre in itertools.product([i + 0.5, i + 1.0], across):
                boxes += [centre, down]
        return torch.tensor(boxes)
    """,
    "counts in a fixed inner loop": """
        sizes = []
        for i in range(x.shape[0]):
            for step in self.steps:
                sizes += [step] * (i // step) + [-1]
        return torch.tensor(sizes)
    """,
    "neighbours": """
        edges = []
        for i in range(x.shape[0]):
            for step, weight in ((1, 5), (-1, 7)):
                if 0 <= i + step < x.shape[0]:
                    edges.append((i, i + step, weight))
        edges = torch.tensor(edges, dtype=torch.long).reshape(-1, 3)
        return edges
    """,
    "two lists in one statement": """
        first, second = [], list()
        for i, j in itertools.combinations_with_replacement(range(x.shape[0]), 2):
            first.append(i), second.append(j / 2)
        return torch.tensor([first, second])
    """,
    "spans": """
        spans = [(i, i + size) for i in range(x.shape[0]) for size in range(3) if i + size < x.shape[0]]
        starts, ends = torch.tensor(spans).t()
        return starts * 100 + ends
    """,
    "combinations": """
        triples = list(itertools.combinations(range(1, x.shape[0]), 3))
        return torch.tensor(triples, dtype=torch.long).view(-1, 3)
    """,
    "permutations": """
        pairs = []
        for i, j in itertools.permutations(range(x.shape[0]), 2):
            pairs.append((i, j))
        return torch.tensor(pairs, dtype=torch.long).view(-1, 2)
    """,
    "list of pairs": "return torch.tensor(list(itertools.product(range(x.shape[0]), range(x.shape[1]))))",
    "comprehension": """
        return torch.tensor([(i - j, j) for i, j in itertools.product(range(x.shape[0]), range(x.shape[1]))])
    """,
}


def job_of(load, body):
    return job_for(load, f"def forward(self, x):\n        {body.strip()}", *IMAGE)


@pytest.mark.breadth
@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_grid_is_computed_without_a_loop(load, body):
    job = job_of(load, body)
    fixed = autofix.repair(**job, examples=8)
    assert "loop-to-while" not in patterns_of(autofix.report(fixed))
    for x in (torch.zeros(1, 1), torch.zeros(23, 9)):
        torch.testing.assert_close(verified(fixed)(x), job["mod"](x), rtol=0, atol=0)


@pytest.mark.breadth
def test_patch_takes_levels_without_ratios(load):
    body = """
        boxes = []
        for ratios in self.ratios:
            for i in range(x.shape[0]):
                for ratio in ratios:
                    boxes.append(i * ratio)
        return torch.tensor(boxes, dtype=torch.float32)
    """
    fixed = autofix.repair(**job_of(load, body), examples=8)
    fixed.ratios = [[], [0.5]]
    assert fixed(torch.zeros(3, 1)).tolist() == [0, 0.5, 1]


@pytest.mark.parametrize(
    "body",
    [
        """
        sizes = []
        step = 1
        for i in range(0, x.shape[0], step):
            for step in self.steps:
                sizes += [i, step]
        return torch.tensor(sizes)
        """,
        """
        sizes = []
        seen = [1]
        for i in range(x.shape[0]):
            for step in seen:
                sizes += [i, step]
            seen += [2] * (i == 99)
        return torch.tensor(sizes)
        """,
    ],
    ids=["its variable hides another", "its items grow"],
)
def test_inner_loop_does_not_stay_if(load, body):
    with pytest.raises(autofix.RepairError) as refusal:
        autofix.repair(**job_of(load, body), select=["length-loop"], examples=8)
    assert not refusal.value.report.fixes and "after its rewrite" not in refusal.value.report.declined["length-loop"]


@pytest.mark.parametrize("use", ["rows", "rows.sum(0)", "rows.view(torch.float64)"])
def test_rows_that_the_data_may_leave_out_are_no_matrix(load, use):
    body = f"""
        rows = []
        for i, value in enumerate(x[:, 0].tolist()):
            if value != 7.25 + x.shape[1] / 7:
                rows.append((i, 1))
        rows = torch.tensor(rows, dtype=torch.long)
        return {use}
    """
    with pytest.raises(autofix.RepairError, match="may leave a nested list without rows"):
        autofix.repair(**job_of(load, body), select=["listed-rows", "length-loop"], examples=8)


def test_combinations_of_a_range_with_unpacked_bounds_stay(load):
    body = """
        bounds = 1, x.shape[0]
        return torch.tensor(list(itertools.combinations(range(*bounds), 2)), dtype=torch.long)
    """
    with pytest.raises(autofix.RepairError) as refusal:
        autofix.repair(**job_of(load, body), select=["nested-loops"], examples=8)
    assert not refusal.value.report.fixes and "nested-loops" not in refusal.value.report.declined
