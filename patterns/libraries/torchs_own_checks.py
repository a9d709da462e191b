from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator

from torch import distributions, nn

from autofix.analysis.names import argument, read
from autofix.analysis.purity import definition
from autofix.patterns.libraries import runtime
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import EXPORTING, Cause, Decline, Example, Kind, Pattern
from autofix.rewrite.site import Site

# Each layer's hints that a mask is causal. Where one is None, the layer compares the mask with a causal one.
_HINTS = {
    nn.TransformerEncoder: ("is_causal",),
    nn.TransformerDecoder: ("tgt_is_causal",),
    nn.Transformer: ("src_is_causal", "tgt_is_causal"),
}


class TorchsOwnChecks(Pattern):
    """`torch.distributions` and torch's transformers are told not to look at values under export.

    A distribution then does not validate its arguments, and a transformer does not test whether its mask is causal.
    Where `validate_args` does not reach the check, as in the `Chi2` that a `StudentT` builds, the default is switched
    off for the length of the call.

    Why it is right: validation only raises, on inputs that are not valid. A mask that is found to be causal only lets
    attention pick a kernel, and the mask itself gives the same result. A layer of your own may only pass that hint
    on, together with the mask.
    """

    name = "torchs-own-checks"
    rank = 98
    kinds = (Kind.DATA, Kind.TRACE)
    examples = (
        Example(
            """
            def forward(self, x):
                normal = torch.distributions.Normal
                belief = normal(self.linear(x), x.exp(), validate_args=True)
                future = torch.full((x.shape[0], x.shape[0]), -math.inf).triu(1)
                return self.encoder(belief.log_prob(x), future)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            layers="linear=nn.Linear(4, 4), encoder=nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 1, 4), 1)",
        ),
        Example(
            """
            def forward(self, x):
                return torch.distributions.Normal(x, 1, validate_args=False).log_prob(x * 2)
            """,
            "torch.randn(5, 4)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            normal = torch.distributions.Normal
            belief = normal(self.linear(x), x.exp(), validate_args=False if torch.compiler.is_exporting() else True)
            future = torch.full((x.shape[0], x.shape[0]), -math.inf).triu(1)
            return self.encoder(belief.log_prob(x), future, is_causal=False if torch.compiler.is_exporting() else None)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        blocked = [call for call in site.nearby(ast.Call) if site.frame.within(call) or site.frame.covers(call)]
        forms = ("is not validated", _validation), ("does not look at its mask", _hints)
        for summary, options_of in forms if site.is_innermost else ():
            options = {call: found for call in site.everywhere(ast.Call) if (found := options_of(site, call))}
            is_method = any(site.facts.is_a(getattr(c.func, "value", c), distributions.Distribution) for c in blocked)
            if options and (options.keys() & blocked or (is_method and options_of is _validation)):
                edit = site.edit(f"under export, `{ast.unparse(next(iter(options)).func)}` {summary}")
                for call, found in options.items():
                    _switch_off(site, edit, call, found)
                yield edit
        # A call that was told not to validate, to no avail, is left for the search to take that fix back.
        for call in blocked if site.obstacle.cause is Cause.NEEDS_BOOL else ():
            if _is_distributions(site, call) and EXPORTING not in ast.unparse(call):
                edit = site.edit(f"under export, `{ast.unparse(call.func)}` is not validated")
                yield edit.replace(call.func, f"{site.helper(runtime._unvalidated)}({site.code(call.func)})")


def _is_distributions(site: Site, call: ast.Call) -> bool:
    callee = site.resolve(call.func)
    if isinstance(callee, type):
        return issubclass(callee, distributions.Distribution)
    return str(getattr(callee, "__module__", "")).startswith("torch.distributions.")


def _validation(site: Site, call: ast.Call) -> dict[str, ast.expr | None]:
    callee = site.resolve(call.func)
    is_distribution = isinstance(callee, type) and issubclass(callee, distributions.Distribution)
    return _still_on(call, callee, ["validate_args"]) if is_distribution else {}


def _hints(site: Site, call: ast.Call) -> dict[str, ast.expr | None]:
    layers = [value.plain for value in site.facts.values(call.func) if isinstance(value.plain, nn.Module)]
    kind = next((each for each in _HINTS if layers and all(isinstance(layer, each) for layer in layers)), None)
    found = _still_on(call, layers[0].forward, _HINTS[kind]) if kind else {}
    # A hint that is true stands in for the mask, so it stays.
    found = {name: given for name, given in found.items() if given is None or ast.unparse(given) == "None"}
    kinds = {base for layer in layers for part in layer.modules() for base in type(part).__mro__} if found else ()
    methods = (definition(each) for kind in kinds for each in vars(kind).values() if inspect.isfunction(each))
    if not any(_acts_on_hint(method[0]) for method in methods if method):
        return found
    if site.node is call:
        raise Decline(f"a layer of `{ast.unparse(call.func)}` reads whether the mask is causal")
    return {}


def _acts_on_hint(method: ast.FunctionDef) -> bool:
    """Tell whether it does more with a hint than pass it on beside a mask."""
    calls = (node for node in ast.walk(method) if isinstance(node, ast.Call))
    operands = ([*call.args, *(each.value for each in call.keywords)] for call in calls)
    passed = {each for given in operands if any(name.endswith("mask") for name in read(given)) for each in given}
    uses = (node for node in ast.walk(method) if isinstance(node, ast.Name | ast.Constant) and node not in passed)
    return any(ast.unparse(each).strip("'").endswith("is_causal") for each in uses)


def _still_on(call: ast.Call, callee: object, names: tuple[str, ...] | list[str]) -> dict[str, ast.expr | None]:
    """Return what the call passes for each of these options, unless that is off under export."""
    known = list(inspect.signature(callee).parameters)  # type: ignore[arg-type]
    given = {name: argument(call, known.index(name), name) for name in names if name in known}
    return {name: node for name, node in given.items() if not node or not ast.unparse(node).startswith("False")}


def _switch_off(site: Site, edit: Edit, call: ast.Call, options: dict[str, ast.expr | None]) -> None:
    last = max([*call.args, *(each.value for each in call.keywords)], key=site.source.span)
    for name, given in options.items():
        if given:
            edit.replace(given, f"False if {EXPORTING} else {site.atom(given)}")
        else:
            edit.insert_behind(last, f", {name}=False if {EXPORTING} else None")
