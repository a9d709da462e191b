"""The private interfaces of torch that autofix stands on. These fail first on a torch that changed them."""

import pytest
import sympy
import torch
from support import job_for

from autofix import torch_private
from autofix.diagnose.export import quiet


def failure(load, body):
    job = job_for(load, f"def forward(self, x):\n    {body}", "torch.randn(5, 4)", "({0: n},)")
    watch = torch_private.ExportWatch()
    job["mod"].register_forward_pre_hook(lambda _, args: watch.note_inputs(list(args)))
    with quiet(), watch.watching(), pytest.raises(Exception) as caught:  # noqa: B017
        torch.export.export(**job)
    return caught.value, watch


def innermost(stack):
    filename, line, _, column, end_column = [frame for frame in stack if "model_" in frame[0]][-1]
    with open(filename) as file:
        return file.readlines()[line - 1][column:end_column]


def test_data_dependent_error_has_a_condition_and_a_span(load):
    error, _ = failure(load, "return x * int(x.argmax())")
    assert isinstance(torch_private.undecided_condition(error), sympy.Basic)
    assert innermost(torch_private.error_stack(error)) == "int(x.argmax())"


def test_error_inside_a_branch_has_the_inner_line(load):
    error, _ = failure(load, "return torch.cond(x.sum() > 0, lambda: x + 1 if x.max() > 1 else -x, lambda: x * 2)")
    assert torch_private.is_value_branch_error(error)
    assert "x.max() > 1" in innermost(torch_private.error_stack(error))


def test_guard_has_its_input_axis_and_its_span(load):
    error, watch = failure(load, "return x / len(x)")
    (guard,) = [guard for guard in watch.guards if isinstance(guard.expression, sympy.Eq)]
    assert torch_private.is_constraint_violation(error)
    assert (watch.axes[guard.expression.lhs], guard.expression.rhs) == ((0, 0), 5)
    assert innermost(guard.stack) == "len(x)"


def test_dimensions():
    root = torch.export.Dim("base", max=9)
    assert torch_private.linear_form(3 * root + 1) == (root, 3, 1)
    assert (torch_private.upper_bound(root), torch_private.upper_bound(torch.export.Dim("free"))) == (9, None)
    hints = torch.export.Dim.DYNAMIC, torch.export.Dim.STATIC, root
    assert [torch_private.is_dynamic_hint(each) for each in hints] == [True, False, False]
