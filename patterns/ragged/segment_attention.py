from __future__ import annotations

import ast
import inspect
import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from autofix.analysis.attention import AttentionTracker, Stage
from autofix.analysis.formulas import Formulas
from autofix.analysis.liveness import Liveness
from autofix.analysis.names import bound, loads
from autofix.analysis.rows import RowTracker
from autofix.patterns.ragged import runtime
from autofix.patterns.ragged.consumers import CATS, axis_of, consumers
from autofix.patterns.ragged.pieces import why_mixed
from autofix.patterns.ragged.representation import Hoisted, Mapped, Packed, bindings
from autofix.patterns.ragged.resolver import Resolver
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Scope, Site, atom
from autofix.rewrite.toolkit import LOOP, Comparison, block, lines, no_noise, raise_shortage

MOST_SCOPES = 24


class SegmentAttention(Pattern):
    """Attention that runs once for each segment of a packed sequence runs on padded batches with a key mask.

    Each batch holds the segments that are at least half as long as its longest, so padding at most doubles a length. A
    target without loops gets one batch for all. Each parameter that the call leaves at None is tried for the mask.
    Eager mode keeps the loop, so other attention kernels behave as before.

    Why it is right: the batched body is traced twice. With a symbolic number of segments, each operator is known to
    treat every segment alone. With a symbolic length, positions meet only in attention whose scores got the key mask.
    With and without that mask, the body must run the same operators, apart from adding it.
    """

    name = "segment-attention"
    rank = 170
    examples = (
        Example(
            """
            def forward(self, x, lengths):
                segments = x.split(lengths.tolist(), dim=2)
                return torch.cat([F.scaled_dot_product_attention(s, s, s) for s in segments], dim=2)
            """,
            "torch.randn(1, 2, 9, 4), torch.tensor([4, 2, 3])",
            "({2: n}, {0: m})",
        ),
        Example(
            """
            def forward(self, x, lengths):
                outputs = []
                for segment in torch.split(x, lengths.tolist()):
                    attended, _ = self.attention(segment, segment, segment, need_weights=False)
                    outputs.append(attended + segment)
                return torch.cat(outputs)
            """,
            "torch.randn(9, 4), torch.tensor([4, 2, 3])",
            "({0: n}, {0: m})",
            layers="attention=nn.MultiheadAttention(4, 2, batch_first=True)",
        ),
        Example(
            """
            def forward(self, x, lengths):
                segments = x.split(lengths.tolist(), dim=2)
                return torch.cat([F.scaled_dot_product_attention(s, s, s) / s.shape[2] for s in segments], dim=2)
            """,
            "torch.randn(1, 2, 9, 4), torch.tensor([4, 2, 3])",
            "({2: n}, {0: m})",
            matches=False,
        ),
    )
    after = """
        def forward(self, x, lengths):
            if torch.compiler.is_exporting():

                def attend(group_lengths, s):
                    s = s.squeeze(1)
                    key_mask = _key_mask(group_lengths, s, dim=2, rank=4)
                    attended = F.scaled_dot_product_attention(s, s, s, attn_mask=key_mask)
                    return attended.unsqueeze(1)

                return _by_length(attend, lengths, [x], [2], 2)
            else:
                segments = x.split(lengths.tolist(), dim=2)
                return torch.cat([F.scaled_dot_product_attention(s, s, s) for s in segments], dim=2)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for call, items, resolver in consumers(site, *CATS):
            if not isinstance(items, Mapped) or (axis := axis_of(site, call)) is None:
                continue
            pairs = bindings(items.target, items.source)
            packed = {
                name.id: source for name, source in pairs if isinstance(source, Packed) and isinstance(name, ast.Name)
            }
            if len(packed) == len(pairs) and len({source.lengths for source in packed.values()}) == 1:
                yield from _Batching(site, call, items, resolver, packed, axis).edits()


class _Batching:
    def __init__(
        self, site: Site, call: ast.Call, items: Mapped, resolver: Resolver, packed: dict[str, Packed], axis: int
    ) -> None:
        self._site, self._call, self._items, self._resolver, self._axis = site, call, items, resolver, axis
        self._hoisted = Hoisted(site)
        self._packed = {name: each.hoisted(self._hoisted.bind) for name, each in packed.items()}
        self._lifted = _as_batches_of_one(site, items, packed) if axis == 0 else {}
        if self._lifted:
            # The body then works on segments of `x[None]`, whose leading axis the segments can take over.
            for name, each in self._packed.items():
                self._packed[name] = replace(each, values=f"{each.values}[None]", dim=1, rank=each.rank + 1)
            self._items, self._axis = replace(items, element=_only_entry(site, items.element)), 1  # type: ignore[arg-type]
        self._suffix = "[0]" * bool(self._lifted)
        self._first = next(iter(self._packed.values()))
        self._mask, self._result, self._longest = map(site.fresh, ("key_mask", "attended", "longest"))
        live = Liveness(site.function).before[resolver.consumer] | Liveness(site.function).after[resolver.consumer]
        self._names = {name: site.fresh(f"{name}_batch") if name in live else name for name in packed}

    def edits(self) -> Iterator[Edit]:
        site = self._site
        slots = list(self._mask_slots())
        if not slots:
            return
        scopes = self._uneven_scopes()
        wanted = [site.run(f"result = {site.code(self._call)}", scope)["result"] for scope in scopes]
        merges = (True, False) if all(each.dim > 0 for each in self._packed.values()) and self._axis > 0 else (False,)
        rank = self._first.rank
        for merge, (slot, mask_rank) in itertools.product(
            merges, itertools.product([*slots, None], (rank, rank + 1, 2))
        ):
            setup, body, joined = self._code(merge, slot, mask_rank)
            code = lines(setup, body, f"{self._result} = {joined}")
            if all(self._gives(code, *pair) for pair in zip(scopes, wanted)):
                if why := self._why_mixed(site.run(setup, scopes[0]), body, merge, slot is not None):
                    raise Decline(f"padding could reach a real position: {why}")
                if slot and not self._only_adds_mask(site.run(setup, scopes[0]), body):
                    raise Decline("the attention computes something else when it is given a mask")
                if LOOP not in site.suite.target.lacks and not site.suite.is_padded:
                    yield self._in_groups(merge, setup, body)
                edit = site.edit("attention over each segment becomes one padded batch with a key mask")
                edit.notes.append(
                    "every segment is padded to the longest, which is slow if their lengths differ widely"
                )
                consumer = site.block([self._resolver.consumer], {self._call: joined})
                yield self._resolver.under_export(edit, lines(setup, body, consumer))
                return
        raise Decline("no key mask makes the padded batch equal the loop")

    def _in_groups(self, merge: bool, setup: str, body: str) -> Edit:
        site, lengths, names = self._site, self._first.lengths, [self._names[name] for name in self._packed]
        attend, own = site.fresh("attend"), site.fresh("group_lengths")
        masks = [
            line.replace(f"({lengths}, ", f"({own}, ") for line in setup.splitlines() if line.startswith(self._mask)
        ]
        squeezed = f"{', '.join(names)} = {', '.join(f'{name}.squeeze(1)' for name in names)}" if merge else ""
        result = f"return {self._result}.unsqueeze(1)" if merge else f"return {self._result}"
        function = block(f"def {attend}({', '.join([own, *names])})", squeezed, *masks, body, result)
        tensors, dims = [each.values for each in self._packed.values()], [each.dim for each in self._packed.values()]
        call = f"{site.helper(runtime._by_length)}({attend}, {lengths}, [{', '.join(tensors)}], {dims}, {self._axis})"
        call += self._suffix
        code = lines(
            *self._hoisted.statements(), f"\n{function}\n", site.block([self._resolver.consumer], {self._call: call})
        )
        edit = site.edit("attention over each segment becomes a padded batch for each group of like lengths")
        return self._resolver.under_export(edit, code)

    def _why_mixed(self, scope: Scope, body: str, merge: bool, has_mask: bool) -> str | None:
        code, shift = lines(body, f"result = {self._result}"), 0 if merge else 1
        by_length = {self._names[name]: (scope[self._names[name]], x.dim + shift) for name, x in self._packed.items()}
        by_length |= {self._mask: (scope[self._mask], scope[self._mask].dim() - 1)} if has_mask else {}
        by_segment = {name: (tensor, 0) for name, (tensor, _) in by_length.items()}
        return why_mixed(self._site, scope, code, by_segment, 0, RowTracker()) or why_mixed(
            self._site, scope, code, by_length, self._axis + shift, AttentionTracker(), {self._mask: Stage.MASK}
        )

    def _only_adds_mask(self, scope: Scope, body: str) -> bool:
        """Tell whether the path for a mask is that for None, which the original takes, but for adding the mask."""
        formulas, found, is_fused = Formulas(), [], torch.backends.mha.get_fastpath_enabled()
        formulas.mark_as_zero(scope[self._mask])
        torch.backends.mha.set_fastpath_enabled(False)  # the mask may decide which kernel torch picks
        try:
            for mask in (scope[self._mask], None):
                formulas.reads = set()
                with sdpa_kernel(SDPBackend.MATH), formulas:
                    result = self._site.run(body, scope, {self._mask: mask})[self._result]
                found.append((formulas.of(result), formulas.reads))
        except Exception as error:
            raise_shortage(error)
            return False
        finally:
            torch.backends.mha.set_fastpath_enabled(is_fused)
        return found[0] == found[1]

    def _uneven_scopes(self) -> list[Scope]:
        def is_uneven(scope: Scope) -> bool:
            code = lines(*self._hoisted.statements(), f"result = {self._first.lengths}")
            lengths = self._site.run(code, scope)["result"]
            return bool(0 < lengths.min() < lengths.max())

        scopes = list(filter(is_uneven, self._resolver.scopes()))[:MOST_SCOPES]
        if not scopes:
            raise Decline("no observed input has segments of unequal length")
        return scopes

    def _gives(self, code: str, scope: Scope, want: torch.Tensor) -> bool:
        try:
            got = self._site.run(code, scope)[self._result]
            return not want.isfinite().all() or not Comparison(slack=10).difference(got, want, no_noise)
        except Exception:
            return False

    def _mask_slots(self) -> Iterator[tuple[ast.Call, ast.expr | str]]:
        """Each None that is passed with the segments, and each parameter that is left at None."""
        site, local = self._site, set(bound([self._items.target, *self._items.body]))
        for call in (node for part in (*self._items.body, self._items.element) for node in ast.walk(part)):
            if not isinstance(call, ast.Call) or not any(
                name.id in local for name in loads([*call.args, *call.keywords])
            ):
                continue
            given = [*call.args, *(each.value for each in call.keywords)]
            yield from ((call, each) for each in given if site.facts.is_a(each, type(None)))
            callees = [value.plain for value in site.facts.values(call.func)[:1]]
            if site.calls(call, torch.nn.functional.scaled_dot_product_attention):
                unset = ["attn_mask"] if len(call.args) < 4 else []
            else:
                unset = [name for callee in callees for name in _left_at_none(callee, len(call.args))]
            yield from ((call, name) for name in unset if name not in {each.arg for each in call.keywords})

    def _code(self, merge: bool, slot: tuple[ast.Call, ast.expr | str] | None, mask_rank: int) -> tuple[str, str, str]:
        """With `merge`, the segments take the place of a leading axis of size 1."""
        site, items, first = self._site, self._items, self._first
        batch, lengths = site.helper(runtime._batch_segments), first.lengths
        setup = self._hoisted.statements()
        setup += [f"{self._longest} = {atom(lengths)}.max().clamp(min=2).item()"] + [
            f"{self._names[name]} = {batch}({each.values}, {lengths}, {self._longest}, dim={each.dim})"
            + ".squeeze(1)" * merge
            for name, each in self._packed.items()
        ]
        parts = [*items.body, items.element]
        new: dict[ast.AST, str] = dict(items.renamed)
        names = (node for part in parts for node in ast.walk(part) if isinstance(node, ast.Name))
        new |= {self._lifted.get(node, node): self._names[node.id] for node in names if node.id in self._names}
        if slot:
            keys, dim = self._names[next(iter(self._packed))], first.dim + (not merge)
            setup.append(
                f"{self._mask} = {site.helper(runtime._key_mask)}({lengths}, {keys}, dim={dim}, rank={mask_rank})"
            )
            call, where = slot
            if isinstance(where, str):
                last = max(
                    [*call.args, *(each.value for each in call.keywords)], key=lambda node: site.source.span(node)
                )
                new[last] = f"{site.code(last, new)}, {where}={self._mask}"
            else:
                new[where] = self._mask
        body = lines(site.block(items.body, new), f"{self._result} = {site.code(items.element, new)}")
        arguments = f"{self._result}{'.unsqueeze(1)' * merge}, {lengths}, dim={self._axis}"
        total = f"{atom(first.values)}.shape[{first.dim}]"
        joined = f"{site.helper(runtime._unbatch_segments)}({arguments}, total={total})"
        return lines(*setup), body, joined + self._suffix


def _as_batches_of_one(site: Site, items: Mapped, packed: dict[str, Packed]) -> dict[ast.AST, ast.AST]:
    """Map each use of a segment to the `segment[None]` around it, if all are such and the item is `result[0]`."""
    lifted: dict[ast.AST, ast.AST] = {}
    for name in (each for each in loads([*items.body, items.element]) if each.id in packed):
        around = site.parents[name]
        around = site.parents[around] if isinstance(around, ast.Attribute) else around
        if ast.unparse(around) not in (f"{name.id}[None]", f"{name.id}.unsqueeze(0)") or packed[name.id].dim:
            return {}
        lifted[name] = around
    return lifted if _only_entry(site, items.element) and not packed.keys() & bound(items.body) else {}


def _only_entry(site: Site, node: ast.expr) -> ast.expr | None:
    match node:
        case ast.Subscript(batch, ast.Constant(0)) | ast.Call(ast.Attribute(batch, "squeeze"), [ast.Constant(0)]):
            return batch if site.facts.always(batch, lambda value: value.shape and value.shape[0] == 1) else None
    return None


def _left_at_none(callee: object, given: int) -> list[str]:
    try:
        parameters = inspect.signature(callee.forward if isinstance(callee, torch.nn.Module) else callee).parameters  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return []
    return [name for name, parameter in list(parameters.items())[given:] if parameter.default is None]
