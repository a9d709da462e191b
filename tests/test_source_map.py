"""Messages show the user's own lines, also where the blocker lies in generated code."""

import ast
import textwrap

import pytest
from support import job_for

import autofix
from autofix.diagnose.obstacle import Kind, Obstacle
from autofix.rewrite.edit import Edit
from autofix.source.files import FunctionId
from autofix.source.locate import frame_of
from autofix.source.patchset import PatchSet

SOURCE = """\
def forward(x):
    x = x + 1
    # halve or pick
    if x.sum() > 0:
        x = x + 1
        x = x[x > 0].mean()
    else:
        x = x + 1
    return x
"""
LOWERED = """\
def if_true(x):
    x = x + 1
    x = pick(x, x > 0).mean()
    return (x,)
def if_false(x):
    x = x + 1
    return (x,)
(x,) = branch(is_positive(x), if_true, if_false)
"""


@pytest.fixture(params=["\n", "\r\n"])
def path(tmp_path, request):
    (path := tmp_path / "model.py").write_bytes(SOURCE.replace("\n", request.param).encode())
    return str(path)


def edited(patches, path, change):
    edit = Edit(patches.source(path), "")
    change(edit, patches.function(FunctionId(path, "forward")).body)
    return edit.applied_to(patches)


def lowered(path):
    return edited(PatchSet(), path, lambda edit, body: edit.replace_statements(body[1], body[1], LOWERED))


def origins(patches, path, start):
    lines = enumerate(patches.source(path).lines, 1)
    return [patches.patch(path).original_line(number) for number, line in lines if line.strip().startswith(start)]


def test_copied_lines_keep_their_own_and_generated_ones_get_the_replaced_statement(path):
    patches = lowered(path)
    assert origins(patches, path, "x = x + 1") == [2, 5, 8]
    assert origins(patches, path, "x = pick") == [6]
    assert origins(patches, path, ("def if_", "(x,) =", "return (x,)")) == [4] * 5
    assert origins(patches, path, "return x") == [9]


def test_maps_of_several_edits_compose(path):
    patches = edited(lowered(path), path, lambda edit, body: edit.insert_before(body[1].body[1], "x = x + 1\ny = x"))
    patches = edited(patches, path, lambda edit, body: edit.remove(body[0]).insert_after(body[2], "z = x"))
    assert origins(patches, path, "x = x + 1") == [5, 6, 8]
    assert origins(patches, path, ("y = x", "z = x", "return x")) == [6, 4, 9]


def test_copy_of_a_repeated_line_is_placed_by_its_neighbours(tmp_path):
    source = "def forward(x):\n    if x:\n        if x:\n            x = 1\n    return x\n"
    (path := tmp_path / "model.py").write_text(source)
    code = "def side(x):\n    if x:\n        x = 1\n    return x\nx = branch(x, side)"
    patches = edited(PatchSet(), str(path), lambda edit, body: edit.replace_statements(body[0], body[0], code))
    assert origins(patches, str(path), "if x:") == [3]


def test_moved_statement_keeps_its_line_and_new_code_skips_the_comment(path):
    def change(edit, body):
        edit.remove(body[1].body[1]).insert_before(body[1], "y = 0\nx = x[x > 0].mean()")

    assert origins(edited(PatchSet(), path, change), path, ("y = 0", "x = x[")) == [4, 6]


@pytest.mark.parametrize(
    ("code", "line", "marked"), [("is_positive(x)", 4, None), ("x > 0", 6, "x > 0"), ("pick(x, x > 0)", 6, None)]
)
def test_blocker_in_generated_code_shows_the_users_line(path, code, line, marked):
    patches = lowered(path)
    source = patches.source(path)
    node = next(node for node in ast.walk(source.tree) if ast.unparse(node) == code)
    blocker = Obstacle(Kind.DATA, "", (frame_of(source.function_at(node.lineno), node),)).public(patches)
    assert (blocker.line, blocker.source) == (line, SOURCE.splitlines()[line - 1])
    assert (blocker.column and blocker.source[blocker.column - 1 : blocker.end_column - 1]) == marked
    assert [frame.rpartition(" in ")[2] for frame in blocker.stack] == ["forward"]


def test_refusal_inside_a_lowered_branch_quotes_only_the_users_code(load):
    source = """
        def forward(self, x):
            x = x * len(x)
            if x.sum() > 0:
                x = x * len(x) * hash(str(x.tolist()))
            return x
    """
    job = job_for(load, source, "torch.randn(5, 4)", "({0: n},)")
    with pytest.raises(autofix.RepairError) as caught:
        autofix.repair(**job, examples=20)
    report, own = caught.value.report, [line.strip() for line in textwrap.dedent(source).splitlines()]
    assert len(report.fixes) > 1
    assert all(blocker.source.strip() in own for blocker in report.blockers)
    assert all(frame.endswith(" in forward") for blocker in report.blockers for frame in blocker.stack)
