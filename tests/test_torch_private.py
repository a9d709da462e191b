"""The private interfaces of torch that autofix stands on. These fail first on a torch that changed them."""

from unittest import mock

import pytest
import sympy
import torch
from support import job_for

import autofix
from autofix import torch_private
from autofix.diagnose.export import quiet
from autofix.search.engine import Engine
from autofix.torch_private.causes import Cause, cause_of, undecided_condition
from autofix.torch_private.contexts import forget_control_flow
from autofix.torch_private.specs import is_dynamic_hint, linear_form, upper_bound
from autofix.torch_private.stacks import error_stack, is_python_test
from autofix.torch_private.watch import ExportWatch


def failure(load, body):
    job = job_for(load, f"def forward(self, x):\n    {body}", "torch.randn(5, 4)", "({0: n},)")
    watch = ExportWatch()
    job["mod"].register_forward_pre_hook(lambda _, args: watch.note_inputs(list(args)))
    with quiet(), watch.watching(), pytest.raises(Exception) as caught:  # noqa: B017
        torch.export.export(**job).run_decompositions()
    forget_control_flow()
    return caught.value, watch


def innermost(stack):
    filename, line, _, column, end_column = [frame for frame in stack if "model_" in frame[0]][-1]
    with open(filename) as file:
        return file.readlines()[line - 1][column:end_column]


BRANCH = "return torch.cond(x.sum() > 0, lambda y: {}, lambda y: y * 2, (x,))"
LOOP = "return torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, {}), (torch.zeros(()).long(), x))"
WINDOW = "def raised(y, start):\n        y[:, start : start + 2] += 1\n        return y\n    "
CANARIES = [
    (Cause.NEEDS_BOOL, "return x if x.sum() > 0 else -x"),
    (Cause.NEEDS_BOOL, "return x if x.argmax().item() else -x"),
    (Cause.NEEDS_LENGTH, "return x * len(x[x > 0])"),
    (Cause.NEEDS_LENGTH, "return [row for row in x[x > 0]]"),
    (Cause.NEEDS_NUMBER, "return x * int(x.argmax())"),
    (Cause.NEEDS_NUMBER, "return x * float(x.max())"),
    (Cause.OPERATOR_GUARD, "return F.max_pool1d(x[x > 0][None], 2)"),
    (Cause.SIZE_GUARD, "return x / len(x)"),
    (Cause.EFFECT, BRANCH.format("y.add_(1) * 2")),
    (Cause.EFFECT, "seen = []; " + BRANCH.format("seen.append(y) or y + 1")),
    (Cause.ALIASING, BRANCH.format("y")),
    (Cause.CARRIED_METADATA, LOOP.format("y[1:] * 2")),
    (Cause.UNLIKE_RESULTS, BRANCH.format("(y + 1, y + 2)")),
    (Cause.UNBACKED_STRIDES, BRANCH.format("y.new_ones(y.shape[0], 8)[:, :4]")),
    (Cause.STORED_CONSTANT, BRANCH.format("y * torch.tensor(0.5)")),
    (Cause.CHECK_INSIDE, BRANCH.format("y @ torch.linalg.inv(torch.eye(4)).clone()")),
    (Cause.MATH_INSIDE, BRANCH.format("y * math.sin(y.shape[0])")),
    (Cause.FAKE_CALL, BRANCH.format("y.view(-1, 2) @ y")),
    (Cause.PENDING_UNBACKED, WINDOW + LOOP.format("raised(y.clone(), i.clone().item())")),
    (Cause.UNTRACED, "return x @ self.linear.weight.data"),
    (Cause.UNTRACED, "return x + copy.copy(x)"),
    (Cause.CAUGHT_CALL, "try: self.linear()\n    except TypeError: return x"),
    (Cause.UNKNOWN, "return x.numpy()"),
]


@pytest.mark.parametrize(("cause", "body"), CANARIES, ids=[cause.name for cause, _ in CANARIES])
def test_cause_of_a_real_error(load, cause, body):
    assert cause_of(failure(load, body)[0]) is cause


def test_every_cause_that_torch_raises_has_a_canary():
    not_from_torch = {Cause.REJECTED, Cause.DIVERGES, Cause.EXPORT_BRANCH, Cause.STRIDES}
    assert {cause for cause, _ in CANARIES} == set(Cause) - not_from_torch


def test_failed_trace_of_a_loop_leaves_torch_function_on(load):
    loop = LOOP.format("y + rows").replace(", x))", ", x.new_zeros(x.argmin().item(), 4)))")
    error, _ = failure(load, f"rows = torch.ones(4, 4)\n    {loop}")
    assert "Ne(4, u0)" in str(error)
    with torch.device("meta"):
        assert torch.ones(1).is_meta


def first_obstacle(load, body, **options):
    obstacles = []
    job = job_for(load, f"def forward(self, x):\n    {body}", "torch.randn(5, 4)", "({0: n},)")
    with mock.patch.object(Engine, "_candidates", lambda _, end: obstacles.extend(end.finding.obstacles) or ()):
        autofix.check(**job, examples=20, **options)
    return obstacles[0]


def test_rejection_names_its_operator(load):
    found = first_obstacle(load, "return x.sort(dim=0, stable=True)[0]", target="tensorrt")
    assert (found.cause, found.operator) == (Cause.REJECTED, "sort")


def test_wrong_result_diverges(load):
    assert first_obstacle(load, "return x if isinstance(x.shape[0], int) else -x").cause is Cause.DIVERGES


def test_data_dependent_error_has_a_condition_and_a_span(load):
    error, _ = failure(load, "return x * int(x.argmax())")
    assert isinstance(undecided_condition(error), sympy.Basic)
    assert innermost(error_stack(error)) == "int(x.argmax())"


def test_error_inside_a_branch_has_the_inner_line(load):
    error, _ = failure(load, "return torch.cond(x.sum() > 0, lambda: x + 1 if x.max() > 1 else -x, lambda: x * 2)")
    assert cause_of(error) is Cause.NEEDS_BOOL
    assert "x.max() > 1" in innermost(error_stack(error))


def test_guard_has_its_input_axis_and_its_span(load):
    error, watch = failure(load, "return x / len(x)")
    (guard,) = [guard for guard in watch.guards if isinstance(guard.expression, sympy.Eq)]
    assert (watch.axes[guard.expression.lhs], guard.expression.rhs) == ((0, 0), 5)
    assert innermost(guard.stack) == "len(x)"


def test_max_that_dynamo_inverts_has_its_span(load):
    _, watch = failure(load, "return torch.cond(x.sum() > 0, lambda: x * max(x.shape[0], 4), lambda: -x) / len(x)")
    assert {(kind.name, innermost(stack)) for kind, stack in watch.departures} == {("INVERTED", "max(x.shape[0], 4)")}


def test_dimensions():
    root = torch.export.Dim("base", max=9)
    assert linear_form(3 * root + 1) == (root, 3, 1)
    assert (upper_bound(root), upper_bound(torch.export.Dim("free"))) == (9, None)
    hints = torch.export.Dim.DYNAMIC, torch.export.Dim.STATIC, root
    assert [is_dynamic_hint(each) for each in hints] == [True, False, False]


def test_paths_lead_through_a_node_without_keys():
    class Pair(list):
        pass

    torch.utils._pytree.register_pytree_node(Pair, lambda pair: (list(pair), None), lambda items, _: Pair(items))
    leaves, _ = torch_private.tree_flatten_with_path({"a": Pair([3, 4])})
    assert [(torch_private.keystr(path), leaf) for path, leaf in leaves] == [("['a'][0]", 3), ("['a'][1]", 4)]


def test_guard_from_decomposing_is_the_operators_own():
    class Masked(torch.nn.Module):
        def forward(self, x):
            scores = torch.where(x[:, None, ::2] > 0, x[:, ::2, :2].transpose(1, 2)[..., None], 0)
            return scores.permute(1, 0, 2, 3).contiguous().transpose(0, 1).mul_(x[0, ::2])

    free = dict.fromkeys(range(3), torch.export.Dim.DYNAMIC)
    with (watch := ExportWatch()).watching():
        program = torch.export.export(Masked(), (torch.randn(3, 9, 5),), dynamic_shapes=(free,))
        watch.guards.clear()
        program.run_decompositions()
    assert watch.guards and not any(is_python_test(guard.stack) for guard in watch.guards)
