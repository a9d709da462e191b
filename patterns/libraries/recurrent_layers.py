from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Iterator

from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from autofix.analysis.names import argument, parameters
from autofix.patterns.libraries import runtime
from autofix.patterns.libraries.stand_ins import inspections
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Kind, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import LOOP, has_own_call

_KINDS = (nn.LSTM, nn.GRU, nn.RNN)


class RecurrentLayers(Pattern):
    """`nn.LSTM`, `nn.GRU` and `nn.RNN` on a dynamic length, packed or not, run as a `scan` under export.

    torch unrolls these layers to the example's length. The loop uses the layer's own weights, in any number of layers
    and both directions. A packed batch stays padded, and each row's state stops changing at its length. Where a
    back end rejects the `scan`, or the length depends on data, it is a slower `while_loop`.

    Why it is right: each step is the layer's documented formula, with its dropout between layers in training mode.
    If the model takes a packed batch apart, or tests for its class, the verdict is `inconclusive`.
    """

    name = "recurrent-layers"
    rank = 220
    emits = (LOOP,)
    examples = (
        Example(
            """
            def forward(self, x):
                outputs, last = self.gru(x)
                return outputs + last
            """,
            "torch.randn(5, 2, 4)",
            "({0: n},)",
            layers="gru=nn.GRU(4, 3)",
        ),
        Example(
            """
            def forward(self, x, lengths):
                packed = pack_padded_sequence(x, lengths.tolist(), batch_first=True, enforce_sorted=False)
                outputs, (hidden, cell) = self.lstm(packed)
                return pad_packed_sequence(outputs, padding_value=-1.0), hidden, cell
            """,
            "torch.randn(3, 5, 4), torch.tensor([2, 5, 3])",
            "({0: n, 1: m}, {0: n})",
            layers="lstm=nn.LSTM(4, 3, num_layers=2, bidirectional=True, proj_size=2)",
        ),
        Example(
            """
            def forward(self, x, lengths):
                return self.rnn(pack_sequence(x.split(lengths.tolist()), enforce_sorted=False))[1]
            """,
            "torch.randn(9, 4), torch.tensor([2, 4, 3])",
            "({0: n}, {0: m})",
            layers="rnn=nn.RNN(4, 3, bidirectional=True)",
        ),
        Example(
            """
            def forward(self, x):
                return self.rnn(x)[0]
            """,
            "torch.randn(5, 2, 4)",
            layers="rnn=nn.RNN(4, 3)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            outputs, last = _recurrent(self.gru, x)
            return outputs + last
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        calls = site.everywhere(ast.Call)
        for call in site.nearby(ast.Call) if site.obstacle.kind is Kind.DATA else ():
            if ast.unparse(call.func).startswith("_recurrent") and not argument(call, 99, "as_loop"):
                site.helper(runtime._recurrent, "as_loop")
                yield _as_loop(site, site.edit("the length depends on data, so the scan becomes a loop"), call)
        layers = [call for call in calls if site.facts.is_a(call.func, nn.RNNBase) or _inherited_kind(site, call)]
        packing = [call for call in calls if site.calls(call, pack_padded_sequence, pad_packed_sequence)]
        if not any(site.frame.within(call) or site.frame.covers(call) for call in (*layers, *packing)):
            return
        given = (call.args[0] for call in layers if call.args)
        if not site.is_added(site.function) and not any(
            site.facts.is_tensor(x) and site.facts.follows_data(x) for x in given
        ):
            yield _lowered(site, layers, packing, as_loop=False)
        yield _lowered(site, layers, packing, as_loop=True)


def _inherited_kind(site: Site, call: ast.Call) -> type | None:
    """Return the class whose `forward` a subclass calls through `super()`."""
    is_inherited = re.fullmatch(r"super\(.*\)\.forward", ast.unparse(call.func))
    return next((kind for kind in _KINDS if is_inherited and site.calls(call, kind.forward)), None)


def _kind(call: ast.Call, layer: nn.Module) -> type:
    kind = next((kind for kind in _KINDS if type(layer).forward is kind.forward), None)
    if kind is None or type(layer).__call__ is not kind.__call__:
        raise Decline(f"`{ast.unparse(call.func)}` is a subclass with behaviour of its own")
    if has_own_call(layer):
        raise Decline(f"`{ast.unparse(call.func)}` has a hook, which its steps would not run")
    return kind


def _require_stock_methods(call: ast.Call, layer: nn.Module, kind: type[nn.Module]) -> None:
    """Decline if the layer replaces a method that torch's `forward` reaches, since the steps call none of them."""
    reached = [kind.forward]
    for method in reached:
        for name in method.__code__.co_names:
            stock = inspect.getattr_static(kind, name, None)
            # `flatten_parameters` only moves memory.
            if not inspect.isfunction(stock) or stock in reached or name == "flatten_parameters":
                continue
            if inspect.getattr_static(layer, name) is not stock:
                raise Decline(f"`{ast.unparse(call.func)}` overrides `{name}`, which the steps would not call")
            reached.append(stock)


def _last_operand(site: Site, call: ast.Call) -> ast.expr:
    return max([*call.args, *(each.value for each in call.keywords)], key=site.source.span)


def _as_loop(site: Site, edit: Edit, call: ast.Call) -> Edit:
    return edit.insert_behind(_last_operand(site, call), ", as_loop=True")


def _lowered(site: Site, layers: list[ast.Call], packing: list[ast.Call], as_loop: bool) -> Edit:
    edit = site.edit(f"the recurrent layer runs as a {'loop' if as_loop else 'scan'} under export")
    edit.notes.append("the exported layer takes one step at a time: a small layer, or one on a GPU, costs over 2x")
    for call in layers:
        inherited = _inherited_kind(site, call)
        owner = parameters(site.source.functions[site.outer_key])[0] if inherited else site.code(call.func)
        if inherited:
            kinds = {scope[owner]: inherited for scope in site.scopes(site.statement_of(call))}
        else:
            kinds = {value.plain: _kind(call, value.plain) for value in site.facts.values(call.func)}
        for layer, kind in kinds.items():
            _require_stock_methods(call, layer, kind)
        if not call.args:
            raise Decline("the layer's input is passed by keyword")
        start = min([*call.args, *(each.value for each in call.keywords)], key=site.source.span)
        needs = {kind.__name__.lower() for kind in ([inherited] if inherited else kinds.values())}
        needs |= {"as_loop"} if as_loop else set()
        needs |= set() if site.facts.is_tensor(call.args[0]) else {"packed"}
        edit.replace(call.func, site.helper(runtime._recurrent, *needs))
        if as_loop:
            _as_loop(site, edit, call)
        if inherited:
            edit.insert_behind(_last_operand(site, call), f", forward={site.code(call.func)}")
        edit.insert_at(start, f"{owner}, ")
    if packing:
        edit.doubts += inspections(site, lambda value: issubclass(value.type, PackedSequence), tuple)
    for call in packing:
        is_packing = site.calls(call, pack_padded_sequence)
        edit.replace(call.func, site.helper(runtime._pack_padded if is_packing else runtime._pad_packed))
        lengths = argument(call, 1, "lengths") if is_packing else None
        if lengths is not None and (listed := site.operation(lengths, "tolist")):
            edit.replace(lengths, f"{site.atom(listed.args[0])}.cpu()")
        elif lengths is not None and site.facts.is_a(lengths, list):  # as torch does, in a form that other fixes know
            edit.insert_at(lengths, "torch.tensor(").insert_behind(lengths, ', dtype=torch.long, device="cpu")')
    return edit
