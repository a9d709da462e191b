"""Code that export or torch reads otherwise, where only frames near a stored template show the difference."""

import textwrap

import pytest
import torch
import torch.nn.functional as F
from support import HEADER, exported, job_for, verified

import autofix

PREAMBLE = """\
x = F.normalize(x.nan_to_num(0.0, 0.0, 0.0), dim=1)
match = x @ self.template
excess = F.relu(match - 0.9)
"""
LAYERS = (
    "template=nn.Buffer(F.normalize(torch.arange(48.0).sin(), dim=0), persistent=False), "
    "expert=nn.Sequential(nn.Identity(), nn.ReLU6(inplace=True), nn.Linear(48, 48))"
)
ORDINARY = torch.randn(6, 48, generator=torch.Generator().manual_seed(0)).index_fill(1, torch.tensor(0), 0)
MATCHING = ORDINARY.index_copy(0, torch.tensor([0, 3]), F.normalize(torch.arange(48.0).sin(), dim=0).expand(2, 48))


def job_with(load, body, layers=LAYERS):
    methods = "def forward(self, x):\n" + textwrap.indent(PREAMBLE + textwrap.dedent(body).strip(), "    ")
    inputs = "torch.randn(8, 48, generator=torch.Generator().manual_seed(1))"
    return job_for(load, methods, inputs, "({0: torch.export.Dim('t', min=3, max=16)},)", layers)


def assert_exact(job):
    fixed = autofix.repair(**job, examples=12)
    for run in (fixed, verified(fixed)):
        for x in (ORDINARY, MATCHING):
            torch.testing.assert_close(run(x), job["mod"](x), equal_nan=True)


FLAGS = "flags = np.stack([match.numpy() > 0.9, match.numpy() > 0.95], axis=1)\n"
NUMPY = {
    "any of bytes": "return torch.from_numpy((~flags.astype(np.uint8).any(axis=1)).astype(np.float32) > 0)",
    "all of bytes": "return torch.from_numpy((~np.all(flags.astype(np.uint8), 1)).astype(np.float32) > 0)",
    "einsum of bytes": "return torch.from_numpy(np.einsum('ij->i', flags.astype(np.uint8) * 200).astype(np.float32))",
    "array without axes": "k = (match > 0.9).sum().numpy()\nreturn x + (k / 3 * 1e8 % 1) * (-k / 3 * 1e8 % 1)",
    "overlapping update": "a = flags.astype(np.float32)\na[1:, 0] += a[:-1, 0]\nreturn torch.from_numpy(a)",
    "overlapping store": "a = flags.astype(np.float32)\nb = a[:-1, 0]\na[1:, 0] = b\nreturn torch.from_numpy(a)",
}


@pytest.mark.breadth
@pytest.mark.parametrize("body", NUMPY.values(), ids=NUMPY)
def test_numpy_keeps_its_meaning(load, body):
    assert_exact(job_with(load, FLAGS + body))


@pytest.mark.breadth
@pytest.mark.parametrize("function", ["np.sign", "np.ptp"])
def test_numpy_call_evaluates_its_operand_once(load, function):
    assert_exact(job_with(load, f"h = x.clone()\nreturn h * torch.tensor({function}(h.add_(excess[:, None]).numpy()))"))


@pytest.mark.breadth
def test_numpy_keeps_its_meaning_under_strict_export(load):
    job = job_with(load, FLAGS + NUMPY["any of bytes"]) | {"strict": True}
    torch.testing.assert_close(verified(autofix.repair(**job, examples=12))(MATCHING), job["mod"](MATCHING))


WORK = {
    "whole tensor": "y[loud] = self.expert(h)[loud]",
    "selection": "y[loud] = self.expert(h[loud])",
}


def gated(load, work, test):
    body = f"""
        h, y, loud = x.abs() + 100 * excess[:, None], x.clone(), {test}
        if loud.any():
            {work}
        return y + h
    """
    job = job_with(load, body)
    job["mod"].requires_grad_(False)
    return job


@pytest.mark.breadth
@pytest.mark.parametrize("test", ["x[:, 0] > 0.1", "x[:, 1] > 0.1"], ids=["skipped", "taken"])
@pytest.mark.parametrize("work", WORK.values(), ids=WORK)
def test_layer_writes_to_its_input_only_where_the_branch_is_taken(load, work, test):
    assert_exact(gated(load, work, test))


def test_write_through_an_idle_dropout_is_doubted(load):
    body = "h = x.abs() + 100 * excess[:, None]\nreturn F.relu6(F.dropout(h, training=False), inplace=True) + h"
    job = job_with(load, body)
    fixed = autofix.repair(**job, examples=12, allow_inconclusive=True)
    assert not torch.allclose(exported(fixed, job)(MATCHING), job["mod"](MATCHING))
    assert autofix.report(fixed).verdict == "inconclusive"
    assert "`dropout` returns its input" in str(autofix.report(fixed))


MARGIN = "v = (0.9 - match).sqrt().mean().item()\n"
SETTLED = {
    "unequal to itself": "if v != v:\n    v = 1.0\nreturn x * v",
    "magnitude": pytest.param("return x if 0 <= abs(v) else -x", marks=pytest.mark.breadth),
    "below infinity": pytest.param("is_number = v <= math.inf\nreturn x * is_number", marks=pytest.mark.breadth),
    "minus itself": pytest.param("return x if v - v == 0 else -x", marks=pytest.mark.breadth),
    "remainder": pytest.param("return x if excess.sum().item() % 1 == 0 else -x", marks=pytest.mark.breadth),
    "times zero": "return x + 0 * v",
    "within a branch": pytest.param(
        "if x.sum() < 9:\n    w = (0.9 - match).sqrt().sum().item()\n    x = x if w == w else -x\nreturn x",
        marks=pytest.mark.breadth,
    ),
}


@pytest.mark.parametrize("body", SETTLED.values(), ids=SETTLED)
def test_float_that_algebra_would_remove_is_kept(load, body):
    assert_exact(job_with(load, MARGIN + body))


CLASSES = {
    "identity": "return x * (1 - excess[:, None]) if type(excess) is torch.Tensor else x",
    "lookup": pytest.param(
        "return x * (1 - excess[:, None]) ** {torch.Tensor: 1}.get(excess.__class__, 0)", marks=pytest.mark.breadth
    ),
    "parameter": pytest.param(
        "w = self.expert[2].bias\nreturn x + w * excess[:, None] if type(w) is nn.Parameter else x",
        marks=pytest.mark.breadth,
    ),
    "on every input": pytest.param("return x.exp() if type(x) == torch.Tensor else x", marks=pytest.mark.breadth),
}


@pytest.mark.parametrize("body", CLASSES.values(), ids=CLASSES)
def test_tensor_keeps_its_exact_class(load, body):
    assert_exact(job_with(load, body))


@pytest.mark.breadth
@pytest.mark.parametrize(
    "body",
    ["return x[0] if type(x) in (list, tuple) else x.exp()", "h = x.exp()\nh.data = h\nreturn h"],
    ids=["class that no tensor has", "data that stays"],
)
def test_harmless_spelling_is_left_alone(load, body):
    assert autofix.report(autofix.repair(**job_with(load, body), examples=12)).verdict == "unchanged"


@pytest.mark.parametrize("scale", [1, pytest.param(100, marks=pytest.mark.breadth)], ids=["seldom", "often"])
def test_assignment_to_data_is_named(load, scale):
    job = job_with(load, f"h = {scale} * x + 100 * excess[:, None]\nh.data = h.clamp(-2, 2)\nreturn h")
    with pytest.raises(autofix.RepairError, match="export drops an assignment to `.data`"):
        autofix.repair(**job, examples=12)


@pytest.mark.breadth
@pytest.mark.parametrize(
    "store", ["h.data = h + excess[:, None]", "g = h * 2\n    g.data = g + excess[:, None]\n    h = g"]
)
def test_assignment_to_data_on_an_untaken_branch_is_named(load, store):
    job = job_with(load, f"h = x + 1\nif excess.sum() > 0:\n    {store}\nreturn h")
    with pytest.raises(autofix.RepairError, match="export drops an assignment to `.data`"):
        autofix.repair(**job, examples=12)


@pytest.mark.breadth
def test_update_of_data_is_kept(load):
    assert_exact(job_with(load, "h = x * 2\nh.data *= 1 - excess[:, None]\nreturn h"))


OWN_OBJECTS = {
    "attribute": "c = collections.UserDict()\n    c.gain = 0.0\n    c.gain = 2.0\n    h += c.gain * excess[:, None]",
    "real part": "z = torch.complex(h, h)\n    z.real = h + excess[:, None]\n    h = z.abs()",
}


@pytest.mark.breadth
@pytest.mark.parametrize("code", OWN_OBJECTS.values(), ids=OWN_OBJECTS)
def test_store_to_an_object_that_an_untaken_branch_makes_is_kept(load, code):
    assert_exact(job_with(load, f"h = x + 1\nif excess.sum() > 0:\n    {code}\nreturn h"))


CHANGES = {
    "item": ("{'a': [0.0]}", "gains = held['a']; gains[0] = 1.0", "held['a'][0]"),
    "append": ("{'a': [0.0]}", "gains = held.get('a'); gains.append(1.0)", "held['a'][-1]"),
    "deque": ("collections.deque([0.0])", "queue = held; queue.appendleft(1.0)", "held[0]"),
    "array": ("np.zeros(2)", "held.fill(1.0)", "float(held[0])"),
    "iterator": ("iter([1.0, 2.0])", "x = x * next(held)", "next(held)"),
    "default": ("collections.defaultdict(float)", "x = x + held['a']", "len(held)"),
}


@pytest.mark.breadth
@pytest.mark.parametrize("made, change, use", CHANGES.values(), ids=CHANGES)
def test_untaken_branch_may_not_change_an_earlier_object(load, made, change, use):
    body = f"held = {made}\nif excess.sum() > 0.15:\n    {change}\nreturn x + {use} * excess[:, None]"
    with pytest.raises(autofix.RepairError, match="changes what `held(.get|.fill)?` held before it"):
        autofix.repair(**job_with(load, body), examples=12)


@pytest.mark.breadth
def test_untaken_branch_may_not_switch_a_layers_mode(load):
    body = "if excess.sum() > 0.15:\n    self.expert.train()\nreturn x + self.expert.training * excess[:, None]"
    with pytest.raises(autofix.RepairError, match="a branch changes `self.expert.train"):
        autofix.repair(**job_with(load, body), examples=12)


IN_BRANCH = {
    "max of a size": "max(x.shape[0], 4)",
    "max of a NaN": pytest.param("max(1.0, (0.9 - match).sqrt().mean().item())", marks=pytest.mark.breadth),
    "quotient": pytest.param("((excess.max() * 0 + 11).item() // 2.2)", marks=pytest.mark.breadth),
}


@pytest.mark.parametrize("factor", IN_BRANCH.values(), ids=IN_BRANCH)
def test_numbers_keep_their_meaning_inside_a_branch(load, factor):
    assert_exact(job_with(load, f"if x[:, 1:].sum() > -4:\n    x = x + excess[:, None] * {factor}\nreturn x"))


@pytest.mark.breadth
def test_max_of_a_loops_counter_stays_max(load):
    body = "h, i = x[0], 0\nwhile h.norm() < 5 and i < x.shape[0]:\n    h, i = h + max(i, 2) / 4, i + 1\nreturn h"
    assert_exact(job_with(load, body))


@pytest.mark.breadth
def test_max_passes_over_a_rare_nan(load):
    assert_exact(job_with(load, "return x + excess[:, None] * max(0.5, (0.9 - match).sqrt().mean())"))


FORCED = {
    "draw": ("np.random.rand()", "draws a random number"),
    "flag": pytest.param("((x.shape[0] > 4) is True)", "no Python number", marks=pytest.mark.breadth),
    "text": pytest.param("{'6': 1.0}.get(str(x.shape[0]), 0.0)", "holds no number", marks=pytest.mark.breadth),
}


@pytest.mark.parametrize("factor, message", FORCED.values(), ids=FORCED)
def test_branch_that_only_forcing_reaches_is_examined_too(load, factor, message):
    body = f"if excess.sum() > 0.15:\n    x = x + excess[:, None] * {factor}\nreturn x"
    with pytest.raises(autofix.RepairError, match=message):
        autofix.repair(**job_with(load, body), examples=12)


@pytest.mark.breadth
def test_other_weights_show_what_the_models_own_hide(load):
    body = "if excess.sum() > 0:\n    x = x + excess[:, None] * x[match > 0.9].squeeze().dim()\nreturn x"
    with pytest.raises(autofix.RepairError, match="with other weights"):
        autofix.repair(**job_with(load, body, LAYERS.replace(", persistent=False", "")), examples=40)


OUTSIDE = {
    "draw": ("random.random()", "draws a random number"),
    "draw in a tensor": ("torch.from_numpy(np.random.rand(48)).float()", "draws a random number"),
    "clock": ("(time.time() % 7)", "may depend on the clock"),
}


@pytest.mark.breadth
@pytest.mark.parametrize("number, message", OUTSIDE.values(), ids=OUTSIDE)
def test_draw_or_time_that_only_rare_values_show_is_refused(load, number, message):
    with pytest.raises(autofix.RepairError, match=message):
        autofix.repair(**job_with(load, f"import random, time\nreturn x + excess[:, None] * {number}"), examples=12)


def test_selections_that_are_seldom_filled_broadcast(load):
    body = """
        hits = (100 * excess).clamp(max=1).long()
        return (x[hits.bool()] - 2 * x[(hits * (hits.cumsum(0) == 1)).bool()]).sum(0)
    """
    assert_exact(job_with(load, body))


@pytest.mark.breadth
def test_product_of_a_tensors_entries_stays_a_tensor(load):
    assert_exact(job_with(load, "return x / len(x) + float(math.prod(1 - excess[:3]))"))


SHRINK = """
class Shrink(nn.Softshrink):
    def forward(self, x):
        self.lambd = 0.5 + F.relu(F.normalize(x.nan_to_num(0.0, 0.0, 0.0)).sum(1) - 6.5).max().item()
        print(f"peak {x.max().item():.2f}")
        return super().forward(x)
"""


@pytest.mark.breadth
def test_setting_that_torchs_own_forward_reads_is_no_statistic(load):
    with pytest.raises(autofix.RepairError, match="a blocker remains") as refusal:
        autofix.repair(load(HEADER + SHRINK).Shrink().eval(), (ORDINARY,), examples=12)
    assert "\n-        print(" in refusal.value.report.diff
    assert "\n-        self.lambd" not in refusal.value.report.diff


FOUND = "found = excess.sum() > 0\n"
BYTES = "pixels, far = (x[:, 0].abs() * 200).byte().numpy(), 300 * int(found)\n"
SWEEP = """
    def sweep(first, step):
        level = x.new_zeros(48)
        for t in range(first, first + step * x.shape[0], step):
            level = (level / 2 + x[t]).tanh()
        return level

    back = int(found)
    return sweep(back * (x.shape[0] - 1), 1 - 2 * back)
"""
EXACT = {
    "bound outside the dtype": BYTES + "return torch.from_numpy(np.clip(pixels, 9 - far, 99))",
    "number outside the dtype": BYTES + "return x + int(np.searchsorted(np.sort(pixels), far))",
    "running product that underflows": """
        factors = (1e3 * excess * torch.arange(x.shape[0]).sub(2).clamp(-1, 0.8) - 20 * found).exp()
        return torch.from_numpy(np.cumprod(factors.numpy())).log()
    """,
    "direction from a caller": SWEEP,
    "NaN from a caller": """
        def scaled(share):
            return x * max(0.25, share)

        weight = (~found).float()
        return scaled((weight / weight).item())
    """,
    "entry that changes before the list is joined": """
        options = {"scale": x.new_ones(())}
        rows = [row.sum() / options["scale"] for row in x]
        options["scale"] = options["scale"] + found
        return torch.stack(rows)
    """,
    "list that is reversed for the next sweep": """
        rates, level = [x.new_full((), 0.5), 0.5 - found / 4], x.new_zeros(48)
        for _ in range(2):
            rate = rates[0]
            for row in x:
                level = level + rate * (row - level).tanh()
            rates.reverse()
        return level
    """,
}


@pytest.mark.breadth
@pytest.mark.parametrize("body", EXACT.values(), ids=EXACT)
def test_value_that_no_input_changes_is_not_relied_on(load, body):
    assert_exact(job_with(load, FOUND + textwrap.dedent(body).strip()))


REMEMBERED = "y = x + self.memory.mean(0)\nself.memory = {}\nreturn y"
REFUSED = {
    "source of a padded copy is written": (
        """
        blocks = x
        if x.shape[0] % 4:
            blocks = F.pad(blocks, (0, 0, 0, 4 - x.shape[0] % 4))
        x.masked_fill_(found, 0)
        return blocks.sum(0)
        """,
        "misses a later write",
    ),
    "local generator reads a rebound variable": (
        """
        def rows():
            for row in x:
                yield row * gain

        gain = x.new_ones(())
        items = rows()
        gain = gain + found
        return sum(items)
        """,
        "cannot be made ahead",
    ),
    "StopIteration ends a map": (
        """
        def admitted(value):
            if value > 0:
                raise StopIteration
            return value + 1

        for gain in map(admitted, excess[:2].unbind()):
            x = x * gain
        return x
        """,
        "the model goes on",
    ),
    "skipped operand raises into a handler": (
        """
        kept = x[(~found).expand(x.shape[0])]
        try:
            if kept.max() > 3 and self.training:
                x = x / 3
        except RuntimeError:
            x = x * 0
        return x
        """,
        "export drops this handler",
    ),
    "array is written": (
        "y = x + torch.from_numpy(self.hits * 2)\nself.hits[:] = found.numpy()\nreturn y",
        "numpy array",
    ),
    "mask sizes the state": (REMEMBERED.format("torch.cat([self.memory, x[excess > 0]])"), "tensor values decide"),
    "count sizes the state": (REMEMBERED.format("x[: 2 + int(found)].clone()"), "tensor values decide"),
}


def remembering(load, body):
    job = job_with(load, FOUND + textwrap.dedent(body).strip())
    job["mod"].memory, job["mod"].hits = torch.zeros(2, 48), torch.zeros(48).numpy()
    return job


@pytest.mark.breadth
@pytest.mark.parametrize(("body", "reason"), REFUSED.values(), ids=REFUSED)
def test_effect_that_no_input_shows_is_refused(load, body, reason):
    with pytest.raises(autofix.RepairError, match=reason):
        autofix.repair(**remembering(load, body), examples=12)


@pytest.mark.breadth
def test_state_that_keeps_its_size_may_take_a_selection(load):
    job = remembering(load, REMEMBERED.format("torch.cat([self.memory, x[excess > 0]])[-2:]"))
    program = verified(autofix.repair(**job, examples=12))
    for x in (MATCHING, ORDINARY):
        torch.testing.assert_close(program(x), job["mod"](x))


HIDDEN = {
    "what only raising the factor shows": (
        "return x + F.softshrink(match, 0.9)[:, None] * len(dir(x.shape[0]))",
        r"no input changes the outcome of .*`F.softshrink\(match, 0.9\)`",
    ),
    "length of a text": ("return x + excess[:, None] * len(str(x.shape[0]))", "no number to look up or take apart"),
    "text of a count": (
        "count = (excess > 0).sum().item()\nreturn x + excess[:, None] * len(f'{count * 100 + 100}'[2:].strip('0'))",
        "no number to look up or take apart",
    ),
    "rank after squeeze": (
        "places = (excess > 0).nonzero().squeeze()\nreturn x + excess[:, None] * places.dim()",
        "`squeeze` drops this axis",
    ),
    "selections of one row": (
        "first = match[excess >= 0][:1]\nkept = match[(excess > 0) | (torch.arange(x.shape[0]) == 0)]\n"
        "return x + torch.where(kept > 0, kept, first).sum()",
        "a length of 1 would broadcast",
    ),
}


@pytest.mark.breadth
@pytest.mark.parametrize(("body", "message"), HIDDEN.values(), ids=HIDDEN)
def test_difference_behind_a_factor_of_zero_is_doubted(load, body, message):
    with pytest.raises(autofix.RepairError, match=message):
        autofix.repair(**job_with(load, body), examples=12)


@pytest.mark.breadth
@pytest.mark.parametrize("strict", [False, True])
def test_min_of_tensors_passes_over_a_later_nan(load, strict):
    body = "root = (1 - 20 * excess).sqrt()\nreturn x * min(root[place] for place in (1, 0))"
    assert_exact(job_with(load, body) | {"strict": strict})


@pytest.mark.breadth
def test_count_in_a_dict_follows_the_data(load):
    body = "counts = {}\ncounts['n'] = (excess > 0).sum().item()\nreturn x * {0: 1.0, 1: 2.0}.get(counts['n'], 3.0)"
    assert_exact(job_with(load, body))


@pytest.mark.breadth
def test_state_that_unique_sizes_is_refused(load):
    body = "self.seen = torch.cat([self.seen, (excess * 25).long()]).unique()\nreturn x * self.seen.numel()"
    with pytest.raises(autofix.RepairError, match="keeps state between calls in `seen`"):
        autofix.repair(**job_with(load, body, LAYERS + ", seen=nn.Buffer(torch.zeros(1).long())"), examples=12)


@pytest.mark.breadth
def test_model_may_import_the_operators_by_name(load):
    job = job_with(load, "x = cond(x.sum() > 0, torch.sin, torch.cos, (x,))\nreturn x if match.max() > 0.2 else -x")
    job["mod"].forward.__globals__["cond"] = torch.cond
    assert_exact(job)
