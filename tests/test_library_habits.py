"""Habits of library code, each in a small model that is repaired and then run on another input."""

import pytest
import torch
from support import exported, job_for, patterns_of, verified

import autofix

HABITS = {
    "exclusive_or_of_tests": (
        "branch-to-cond",
        """
        def forward(self, x):
            return x * 2 if (not self.training) ^ (x.shape[0] < 6) else -x
        """,
    ),
    "same_padding_by_remainder": (
        "branch-to-arithmetic",
        """
        def forward(self, x):
            rest = x.shape[0] % 2
            extra = max(3 - 2, 0) if rest == 0 else max(3 - rest, 0)
            return F.pad(x, (0, 0, extra // 2, extra - extra // 2))
        """,
    ),
    "typed_constructors_of_lists": (
        "plain-lists",
        """
        def forward(self, x):
            halves = torch.FloatTensor([i / 2 for i in range(x.shape[0])])
            return x * halves[:, None] / torch.Tensor(list(x.shape)).sum()
        """,
    ),
    "range_in_a_variable_as_index": (
        "range-to-arange",
        """
        def forward(self, x):
            scores = x @ x.T
            places = range(x.shape[0])
            scores[places, places] = 0
            return scores
        """,
    ),
    "pairs_of_rows": (
        "length-loop",
        """
        def forward(self, x):
            return x[[j for i in range(x.shape[0]) for j in range(1, x.shape[0]) if i != j]]
        """,
    ),
    "rows_of_repeated_numbers": (
        "nested-lists",
        """
        def forward(self, x):
            rows = [[1] * count + [0] * (4 - count) for count in x.argmax(1).tolist()]
            return x * torch.tensor(rows)
        """,
    ),
    "math_in_a_loop": (
        "python-numbers",
        """
        def forward(self, x):
            table = torch.zeros_like(x)
            for place in range(x.shape[0]):
                table[place, 0] = math.sin(place / 3)
            return x + table
        """,
    ),
    "comparison_under_vmap": (
        "python-numbers",
        """
        def forward(self, x):
            def is_late(place):
                return place > 1
            return x * torch.vmap(is_late)(torch.arange(len(x)))[:, None]
        """,
    ),
    "transform_of_the_next_power_of_two": (
        "pinning-operators",
        """
        def forward(self, x):
            length = 2 ** math.ceil(math.log2(2 * x.shape[0]))
            return torch.fft.irfft(torch.fft.rfft(x + 1, n=length, dim=0) ** 2, n=length, dim=0)[: x.shape[0]] / 1000
        """,
    ),
    "repeated_row_and_pairs": (
        "nested-lists",
        """
        def forward(self, x):
            pairs = torch.tensor([[i / 2, math.cos(j)] for i in range(len(x)) for j in range(2)])
            return x + torch.tensor([list(range(4))] * len(x)), pairs
        """,
    ),
    "size_divided_by_torch": (
        "python-numbers",
        """
        def forward(self, x):
            pairs = torch.div(x.numel(), 2, rounding_mode="trunc") - 1
            both = x.view(torch.div(x.size(0) * 4, 2, rounding_mode="floor"), 2) + x.new_ones((pairs + 1, 2))
            return both.unfold(0, 2, 2).flip(0) * torch.div(x.size(0), 2, rounding_mode="trunc").neg()
        """,
    ),
    "loop_result_updated_in_place": (
        "loop-to-while",
        """
        def forward(self, x):
            x = self.linear(x)
            while x.abs().max() > 1:
                x = x / 2
            x += 1
            return x
        """,
    ),
    "list_given_to_another_file": (
        "inline-call",
        """
        def forward(self, x):
            import other_library
            return other_library.padded(x.split(2))
        """,
    ),
    "list_that_another_branch_makes_too": (
        "loop-to-while",
        """
        def forward(self, x):
            if not self.training:
                places = []
                for row in x:
                    places.append(row.argmax().item())
            else:
                places = [0]
            return x[0][places]
        """,
    ),
    "branch_in_an_autograd_function": (
        "branch-to-cond",
        """
        class Flip(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x * 2 if x.sum() > 0 else -x

            @staticmethod
            def backward(ctx, grad):
                return grad

        def forward(self, x):
            return self.Flip.apply(x)
        """,
    ),
    "write_through_a_helper": (
        "branch-to-cond",
        """
        def forward(self, x):
            y, same = x.clone(), lambda tensor: tensor
            if x.sum() > 0:
                same(y)[0] = x[-1]
            return y
        """,
    ),
    "dynamic_number_of_chunks": (
        "micro-batches",
        """
        def forward(self, x):
            return torch.cat([self.linear(part) for part in x.chunk(int(np.ceil(x.shape[0] / 2)))])
        """,
    ),
    "padding_by_any_amount": (
        "needless-branch",
        """
        def forward(self, x):
            if x.shape[0] > 6:
                x = F.pad(x, (0, 0, 0, x.shape[0] + 2))
            return x.sum(0)
        """,
    ),
    "mask_that_is_none_if_it_hides_nothing": (
        "inline-call",
        """
        def mask_for(self, x):
            hidden = x[:, :1] < 0
            if not hidden.any():
                return None
            return hidden

        def forward(self, x):
            mask = self.mask_for(x)
            return x if mask is None else x.masked_fill(mask, 3)
        """,
    ),
    "distribution_that_builds_another": (
        "torchs-own-checks",
        """
        def forward(self, x):
            return torch.distributions.StudentT(x.abs() + 2, x).log_prob(x * 2)
        """,
    ),
    "axes_in_a_tensor": (
        "constant-tensors",
        """
        def forward(self, x):
            if x.dim() > 1:
                order = torch.cat([torch.tensor([1, 0]), torch.arange(2, x.dim())])
                back = order
            x = x.permute(*order).cumsum(0)
            return x.permute(*back)
        """,
    ),
    "same_padding_in_a_helper": (
        "whole-division",
        """
        def forward(self, x):
            return self.linear(F.pad(x, (0, 0, 0, self.spare(x.shape[0], 5, 2))).unfold(0, 5, 2).sum(2)).T.flatten()

        def spare(self, size, kernel, stride):
            windows = math.ceil(size / stride)
            return max(0, kernel - size + (windows - 1) * stride)
        """,
    ),
    "test_of_the_larger_of_two_sizes": (
        "python-numbers",
        """
        def forward(self, x):
            spare = (x.shape[0] + 3) // 4 * 4 - x.shape[0]
            return x * spare if x.shape[0] + 3 > max(1, spare) else x.numpy()
        """,
    ),
    "branch_in_a_constructor": (
        "branch-to-cond",
        """
        class Upright:
            def __init__(self, values):
                self.values = values if values.sum() > 0 else -values

        def forward(self, x):
            return self.Upright(x).values
        """,
    ),
    "slice_that_decomposing_loses": (
        "slice-to-gather",
        """
        def forward(self, x):
            rows, columns = x[0].argmax().item() + 1, x[:, 0].argmax().item() + 1
            table = torch.zeros(()).repeat([rows * columns + 1])
            table[x[:1].argmax(1) * 0] = x[0, :1]
            return table[: rows * columns].view(rows, columns)
        """,
    ),
}


@pytest.mark.breadth
@pytest.mark.parametrize(("pattern", "source"), HABITS.values(), ids=HABITS)
def test_habit_is_repaired(load, pattern, source):
    job = job_for(load, source, "torch.randn(5, 4)", "({0: n},)")
    fixed = autofix.repair(**job, examples=16)
    assert pattern in patterns_of(autofix.report(fixed))
    program = autofix.report(fixed).exported_program.module()
    for x in (torch.arange(28.0).view(7, 4), -torch.ones(2, 4)):
        torch.testing.assert_close(program(x), job["mod"](x))


def test_onnx_gets_the_small_results_of_sigmoid(load):
    job = job_for(load, "def forward(self, x):\n    return (x - 30).sigmoid()", "torch.randn(5, 4)")
    report = autofix.report(autofix.repair(**job, target="onnx", examples=8))
    assert [fix.summary for fix in report.fixes] == ["`sigmoid` is spelled out under export"]


def test_wrapper_that_calls_cached_and_plain_functions(load):
    module = load("""
        import functools

        import torch

        def forwarding(function):
            def wrapper(size):
                return function(size)
            return wrapper

        plain = forwarding(torch.arange)
        cached = forwarding(functools.cache(lambda size: plain(size) * 2))
        for size in range(1, 10):
            cached(size)

        class Model(torch.nn.Module):
            def forward(self, x):
                return x + cached(x.shape[0])
    """)
    shapes = ({0: torch.export.Dim("n", max=9)},)
    report = autofix.report(autofix.repair(module.Model(), (torch.ones(5),), dynamic_shapes=shapes, examples=16))
    assert patterns_of(report) == ["fresh-cache"]
    assert report.exported_program.module()(torch.ones(3)).tolist() == [1, 3, 5]


def test_program_of_the_report_converts_to_onnx(load):
    source = "def forward(self, x, lengths):\n    return torch.stack([g.sum(0) for g in x.split(lengths.tolist())])"
    job = job_for(load, source, "torch.randn(9, 4), torch.tensor([4, 2, 3])", "({0: n}, {0: m})")
    report = autofix.report(autofix.repair(**job, target="onnx", examples=8))
    (sums,) = torch.onnx.export(report.exported_program, verbose=False)(torch.ones(3, 4), torch.tensor([1, 2]))
    assert sums.tolist() == [[1] * 4, [2] * 4]


def test_mask_is_drawn_for_a_batch_that_may_be_empty(load):
    source = "def forward(self, x, mask):\n    return x * mask if x.sum() > 0 else x"
    inputs = "torch.randn(2, 3), torch.tensor([[1, 1, 1], [1, 0, 0]])"
    job = job_for(load, source, inputs, "({0: (b := torch.export.Dim('b', max=8))}, {0: b})")
    program = autofix.report(autofix.repair(**job, examples=12)).exported_program.module()
    assert program(torch.ones(1, 3), torch.tensor([[1, 1, 0]])).tolist() == [[1, 1, 0]]


OWN_OPERATORS = {
    "branch": "torch.cond(x.sum() > 0, true_fn=lambda: x + 1, false_fn=lambda: x * 2)",
    "loop": pytest.param(
        "torch.while_loop(lambda i, h: i < 3, lambda i, h: (i + 1, h * 2), (torch.tensor(0), x))[1]",
        marks=pytest.mark.breadth,
    ),
}


@pytest.mark.parametrize("call", OWN_OPERATORS.values(), ids=OWN_OPERATORS)
def test_model_may_call_an_operator_itself(load, call):
    job = job_for(load, f"def forward(self, x):\n    return {call} / len(x)", "torch.randn(5, 4)", "({0: n},)")
    program = exported(autofix.repair(**job, examples=12), job)
    for x in (torch.ones(3, 4), -torch.ones(7, 4)):
        torch.testing.assert_close(program(x), job["mod"](x))


@pytest.mark.breadth
def test_guard_of_a_call_over_several_lines_is_mended_inside_its_branch(load):
    source = """
        def forward(self, x):
            if x.shape[0] * x.shape[1] == 4:
                return self.grid.view(1, -1, 4)
            resized = F.interpolate(
                self.grid.permute(0, 3, 1, 2), size=(x.shape[0] // 2, x.shape[1] // 2), mode="bilinear", antialias=True
            )
            return torch.cat([self.grid[:, 0], resized.permute(0, 2, 3, 1).view(1, -1, 4)], 1)
    """
    job = job_for(load, source, "torch.randn(6, 10)", "({0: n, 1: m},)", "grid=nn.Parameter(torch.randn(1, 3, 3, 4))")
    program = verified(autofix.repair(**job, examples=16))
    for x in map(torch.zeros, [(2, 2), (2, 9), (9, 3), (8, 8)]):
        torch.testing.assert_close(program(x), job["mod"](x))


@pytest.mark.breadth
def test_norms_and_pooling_of_one_sequential_take_an_empty_selection_inside_a_branch(load):
    source = "def forward(self, x):\n    return self.head(x[x[:, 0, 0] > 0]).sum(0) if x.sum() > 0 else x[0, :, 1:]"
    layers = "head=nn.Sequential(nn.BatchNorm1d(4, 0.5), nn.MaxPool1d(2, 1), nn.InstanceNorm1d(4))"
    job = job_for(load, source, "torch.rand(5, 4, 6)", "({0: n, 2: torch.export.Dim('t', min=4, max=30)},)", layers)
    program, x = verified(autofix.repair(**job, examples=8)), torch.rand(3, 4, 9)
    for inputs in (x, x.index_fill(2, torch.tensor(0), -1)):
        torch.testing.assert_close(program(inputs), job["mod"](inputs))
