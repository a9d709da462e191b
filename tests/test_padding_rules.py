"""Each row of the padding table on inputs with NaN in their padding, and each bound against the true size."""

import functools
import itertools

import pytest
import torch
from support import job_for

from autofix.inputs.constants import Constants
from autofix.inputs.sample import Sample
from autofix.inputs.shapes import read_shapes
from autofix.inputs.space import InputSpace
from autofix.padding.generate import Form, Generator, lowered_for_padding
from autofix.padding.modules import Trimmed, pad, with_padded_forward
from autofix.padding.static import InputRanges
from autofix.targets import TARGETS

SHAPES = "({0: (b := torch.export.Dim('b', min=2, max=4)), 2: torch.export.Dim('t', min=6, max=12)}, {0: b})"
LAYERS = "linear=nn.Linear(4, 4), conv=nn.Conv1d(4, 2, 3, 2, 1), up=nn.ConvTranspose1d(4, 2, 3), norm=nn.BatchNorm1d(4)"
# `x` is (b, 4, t), and `n` holds b integers from 0 to 5. The expressions of a group share one export and nothing else.
GROUPS = {
    "elementwise": """
        x * x[:, :1] + n[:, None, None]; x / x.shape[2]; 7 // (n + 1); x.clamp(max=x.shape[0]); x.long(); x.clone()
        torch.full_like(x, x.shape[2]); torch.arange(1, x.shape[2], 2); x.permute(2, 0, 1)[None]; x.cumsum(2)
        x.cumprod(0); x.cummax(2)[0]; x.cummin(2)[1]; x.logcumsumexp(2); x[:, :1].expand(-1, 3, -1); self.norm(x)
        torch.view_as_real(torch.fft.rfft(x, dim=1)); x.diagonal(0, 0, 2); torch.arange(x.shape[0], x.shape[2])
        torch.arange(0.1, x.shape[2], 1.0, dtype=torch.float64).mul(1e9).round().long()
    """,
    "reductions": """
        x.sum(); x.sum(2); (x > 2).any(2); x.prod(0); x.amax((0, 2)); x.amin(2); x.max(2)[1]; x.min(0)[0]; n.argmax()
        x.argmin(2); x.softmax(2); x.log_softmax(0); x.mean(2); x.var((0, 2)); x.norm(dim=2); x.median(1)[0]
        F.layer_norm(x, x.shape[1:]); F.group_norm(x, 2, self.linear.bias, self.norm.weight); F.instance_norm(x)
        F.group_norm(x[..., :3], 2); x.kthvalue(2, 1)[0]; x.argmax(); x.argmin(keepdim=True)
    """,
    "layers": """
        self.conv(x); self.up(x); self.linear(x.mT); x @ x.mT; x[:, 0].T @ x[:, 1]; torch.cdist(x.mT, x.mT * 2)
        F.max_pool2d(x, (1, 3), 1, (0, 1)); F.avg_pool1d(x, 3, 1, 1); F.avg_pool1d(x, 3, 1, 1, count_include_pad=False)
        F.scaled_dot_product_attention(x.mT, x.mT, x.mT)
        F.scaled_dot_product_attention(x.mT, x.mT, x.mT, is_causal=True); F.scaled_dot_product_attention(x, x, x)
        F.scaled_dot_product_attention(x.mT, x.mT, x.mT, x[:, :1]); x.unfold(2, 3, 1); F.interpolate(x, scale_factor=2)
    """,
    "moves": """
        x.flatten(); x.mT.reshape(-1, 2); x[:, :, -1]; x[1]; x[..., 1::2]; x[..., -3:]; torch.cat([x, x[..., :2], x], 2)
        F.pad(x, (1, 2), value=3.0); F.pad(x > 0, (0, 2)); F.pad(x, (2, 2), "reflect"); x.flip(1, 2); x.roll(2, 2)
        x.repeat(2, 1, 2); x.split([2, x.shape[2] - 2], 2)[1]; x.slice_scatter(x[..., ::2] * 2, 2, step=2)
        torch.select_scatter(x, x[..., 0], 2, -1); x.masked_scatter(x > 0, x * 2); x[0].tril(); x[..., :: x.shape[0]]
    """,
    "indices": """
        x[x > 0]; (x > 1).nonzero(); n.repeat_interleave(n.clamp(0, 5)); x.index_select(2, n); F.embedding(n, x[0].T)
        x.gather(2, n[:, None, None]); x[torch.arange(n.shape[0]), :, -1 - n]
        x.index_add(2, n, x[:, :, 0].T + x[..., :1])
        x.scatter(2, n[:, None, None], 9.0); x[0, 0].scatter_add(0, n, x[:, 0, 0]); x.index_put((x > 0,), x[0, 0, 0])
        x[0, 0].scatter_reduce(0, n, x[:, 0, 0], "amax")
    """,
    "orders": """
        x.sort(2); x.topk(2, 2, largest=False); n.sort(descending=True, stable=True); n.unique_consecutive()
        n.unique(return_inverse=True, return_counts=True); n.clamp(0, 5).bincount(minlength=2)
        torch.searchsorted(x.sort(2)[0], x[..., :2].contiguous(), right=True); torch.bucketize(x, n.sort()[0].float())
    """,
}


def expressions(group):
    return [code.strip() for line in GROUPS[group].strip().splitlines() for code in line.split(";")]


def generator_for(job, is_static=False):
    example = Sample(job["args"], {})
    shapes = read_shapes(job["mod"], example, job["dynamic_shapes"])
    lowered = lowered_for_padding(torch.export.export(**job), is_static)
    return Generator(lowered, InputSpace(shapes, Constants(), 1), lambda node: None), lowered, shapes


def model_job(load, body):
    source = "def forward(self, x, n):\n    " + "\n    ".join(body)
    return job_for(load, source, "torch.randn(3, 4, 8), torch.tensor([5, 0, 2])", SHAPES, LAYERS)


def assert_static_form_agrees(job, names=None):
    """Return the generated code."""
    model, (generator, lowered, shapes) = job["mod"], generator_for(job, is_static=True)
    code = generator.module_code(model, Form(static=InputRanges(lowered, shapes, {})), TARGETS["export"])
    static = with_padded_forward(type(model)().eval(), code)
    static.load_state_dict(model.state_dict())
    run = Trimmed(static, None, functools.partial(pad, static))
    for batch, time in itertools.product((2, 3, 4), (6, 11, 12)):
        for n in (torch.randint(6, (batch,)), torch.full((batch,), 5)):
            given = torch.randn(batch, 4, time), n
            ours, theirs = ([each.clone() for each in given] for _ in range(2))
            for index, (got, want) in enumerate(zip(run(*ours), model(*theirs), strict=True)):
                name = names[index] if names else index
                torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4, msg=lambda text, at=name: f"{at}: {text}")
            torch.testing.assert_close(ours, theirs)
    return code


@pytest.mark.parametrize("group", GROUPS)
def test_rules(load, group):
    codes = expressions(group)
    assert_static_form_agrees(model_job(load, [f"return {', '.join(codes)}"]), codes)


@pytest.mark.parametrize(
    ("body", "bound"),
    [
        (["return x[x > 0]"], "4 * b * t"),
        (["return n.clamp(0, 2).unique()"], "3"),
        (["return n.repeat_interleave(n.clamp(0, 5) // 2)"], "(5 * b) // 2"),
        (["k = n.max().item()", "return torch.arange(k) * x[..., :k]"], "t"),
        (["k = n.max().item()", "return F.embedding(torch.arange(k), x[0].T).T"], "t"),
        (["k = n.max().item()", "torch._check(2 * k <= x.shape[2] + 4)", "return torch.ones(k)"], "t // 2 + 2"),
        (["return torch.ones((n.clamp(0, 5) * 9)[:, None].expand(-1, 2).split(1, 1)[1].max().item())"], "45"),
    ],
    ids=["mask", "range of values", "sum", "later broadcast", "later lookup", "later check", "part of a split"],
)
def test_bound(load, body, bound):
    job = model_job(load, body)
    generator, lowered, _ = generator_for(job)
    size = lowered.graph.output_node().args[0][0].meta["val"].shape[-1].node.expr
    derived = generator.named(generator.bounds.most(size))
    for b, t in ((2, 6), (3, 7), (4, 12)):
        true = job["mod"](torch.ones(b, 4, t), 5 - torch.arange(b) % 2).shape[-1]
        assert true <= eval(derived) == eval(bound), derived


def test_bound_that_does_not_rise_with_its_size_holds_at_every_size(load):
    generator, lowered, _ = generator_for(model_job(load, ["return x.new_ones(-x.shape[2] % 4 + 2)"]))
    size = lowered.graph.output_node().args[0][0].meta["val"].shape[0].node.expr
    assert generator.bounds.at_maxima(size, generator.maxima()) == 5  # and 2 at the largest length


def test_bounded_loops_scan_and_a_write_to_an_input(load):
    body = """
        start = torch.zeros((), dtype=torch.long), x.clone()
        step = lambda count, y: (count + 1, y / 2 + y.mean(2, keepdim=True) / 4)
        halved = torch.while_loop(lambda count, y: (count != 3) & (y.amax() > 1), step, start)
        limit = torch.scalar_tensor(x.shape[0], dtype=torch.long)
        counted = torch.while_loop(lambda count, y: count < limit, step, start)
        endless = torch.while_loop(lambda count, y: y.amax() > 1, step, start)
        rows = x.permute(2, 0, 1).clone(memory_format=torch.contiguous_format)
        sums = torch._higher_order_ops.scan(lambda total, row: (total + row, total * row), rows[0].clone(), rows)
        x.mul_(2)
        return halved, counted, endless, sums
    """
    job = model_job(load, [line.strip() for line in body.strip().splitlines()])
    code = assert_static_form_agrees(job)
    assert code.count(" = run_unrolled(") == 3 and code.count(" = run_while(") == 1
