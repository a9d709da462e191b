"""A near-miss for every `Decline` in the catalog: a small model that the pattern turns down, and the reason why."""

import ast
import re
import textwrap
from typing import NamedTuple

import pytest
from support import ROOT, job_for

import autofix
from autofix.patterns.padded.fixed_window import FixedWindow
from autofix.rewrite.pattern import Decline


class Given(NamedTuple):
    parameters: str
    inputs: str
    shapes: str = "None"


class Row(NamedTuple):
    pattern: str
    reason: str
    """A piece of the message, from between the holes of its f-string."""
    given: Given
    source: str
    """The body of `forward`, or whole methods if `forward` is among them."""
    layers: str = "linear=nn.Linear(4, 4)"
    target: str = "export"
    after: tuple[str, ...] = ()
    """The patterns that must clear the way first."""


FIXED = Given("x", "torch.randn(3, 4)")
X = Given("x", "torch.randn(5, 4)", "({0: n},)")
GRID = Given("x", "torch.randn(5, 3, 4)", "({0: n, 1: m},)")
LENGTHS = Given("lengths", "torch.tensor([4, 2, 3])", "({0: n},)")
PACKED = Given("x, lengths", "torch.randn(9, 4), torch.tensor([4, 2, 3])", "({0: n}, {0: m})")
BATCH = Given("x, lengths", "torch.randn(3, 6, 4), torch.tensor([6, 2, 4])", "({0: n, 1: m}, {0: n})")
PAIR = Given("x, y", "torch.randn(3), torch.randn(3)", "({0: n}, {0: m})")
HUGE = X._replace(shapes="({0: torch.export.Dim('n', max=100_000)},)")
CONV = "conv=nn.Conv1d(4, 4, 3, 2, 1)"

# fmt: off
ROWS = [
    Row("inner-gradient", "of which it would get a copy", X, """
        parts = {"bias": self.linear(x)}
        position = x.detach().requires_grad_()
        with torch.enable_grad():
            parts["bias"] = parts["bias"] * 2
            (force,) = torch.autograd.grad(self.linear(position).tanh().sum(), position)
        return force + parts["bias"]
    """),
    Row("plain-loops", "the call is not evaluated just once for its statement", X, """
        period = x[0].argmax().item()
        return x * (0 < self.linear.in_features <= next((size for size in (1, 2) if size > period), 4))
    """),
    Row("last-items", "other code may see it without its last items", X, """
        out = same = [x[0], x[0]]
        for row in x:
            out.append(row + out[-2] + same[-1])
        return torch.stack(out)
    """),
    Row("running-join", "is read in several ways", X, """
        memory = [x[0]]
        for row in x:
            memory.append(row + torch.stack(memory).mean(0) + memory[len(memory) // 2])
        return memory[-1]
    """),
    Row("running-join", "or a join of them may be written to", X, """
        memory = [x[0] + 1]
        for row in x:
            memory.append(row + torch.stack(memory).relu_().mean(0))
        return torch.stack(memory)
    """),
    Row("running-join", "so nothing bounds its join", X, """
        peaks = [x[0]]
        for row in x:
            peaks.append(row[row == row.max()] + torch.cat(peaks).mean())
        return torch.cat(peaks)
    """),
    Row("sliding-list", "other code may hold `recent`", X, """
        recent = [x[0], x[0]]
        same = recent
        for row in x:
            recent.pop(0)
            recent.append(row + same[0])
        return recent[1]
    """),
    Row("sliding-list", "or see it change", X, """
        from contextlib import suppress
        recent = [x[0]]
        for row in x:
            with suppress(IndexError):
                recent.pop()
                recent.pop()
                row = -row
            recent.append(row)
        return recent[0]
    """),
    Row("inline-list", "would run once for each reader", BATCH, """
        crops = [self.drop(row[:length, : length - 1]) for row, length in zip(x, lengths)]
        return torch.stack([crop.sum() for crop in crops]), torch.cat([crop.flatten() for crop in crops])
    """, layers="drop=nn.Dropout(0.5)"),
    Row("inline-list", "`self.noisy(row[:length, :length - 1])` would run once for each reader", BATCH, """
        def noisy(self, crop):
            return F.dropout1d(crop, 0.5, self.training)
        def forward(self, x, lengths):
            crops = [self.noisy(row[:length, : length - 1]) for row, length in zip(x, lengths)]
            return torch.stack([crop.sum() for crop in crops]), torch.cat([crop.flatten() for crop in crops])
    """),
    Row("filled-mask", "and may give another value each time", LENGTHS, """
        return pad_sequence([torch.ones(n) * torch.rand(()) for n in lengths])
    """),
    Row("pad-segments", "`rand` is not known to treat each row alone", PACKED, """
        return pad_sequence([clip * torch.rand(4) for clip in x.split(lengths.tolist())])
    """),
    Row("nested-windows", "would run once for each window", BATCH, """
        windows = []
        for row in range(x.shape[0]):
            clip = F.dropout(x[row], 0.5, self.training)
            for start in range(0, int(lengths[row]), 2):
                windows.append(clip[start : start + 2])
        return pad_sequence(windows)
    """),
    Row("inline-list", "`torch.rand(())` would run once for each reader", BATCH, """
        crops = [row[:length, : length - 1] * torch.rand(()) for row, length in zip(x, lengths)]
        return [torch.stack([crop.sum() ** power for crop in crops]) for power in (1, 2)]
    """),
    Row("counted-ids", "needs a dict, and not only its ids", LENGTHS, """
        counts = collections.Counter(lengths.tolist())
        counts.update([2])
        return lengths * counts[2]
    """),
    Row("all-at-once", "draws or changes something anew in each iteration", X, """
        return torch.stack([row * torch.rand(4) for row in x])
    """),
    Row("range-to-arange", "is read from a tensor that is written before the items are used", X, """
        count = x[0].argmax()
        rows = range(count)
        count += 1
        return x[rows].sum(0) / count
    """),
    Row("id-sets", "its open order may show", LENGTHS, """
        return torch.tensor(list(set(lengths.tolist())))
    """),
    Row("id-sets", "`total` passes from one iteration to the next", LENGTHS, """
        total = torch.zeros(())
        def share():
            return 1 / (1 + total)
        for length in set(lengths.tolist()):
            total = total + length * share()
        return total
    """),
    Row("id-sets", "the order of a set is open, and", LENGTHS, """
        total = 0
        for length in set(lengths.tolist()):
            total = total * 2 + length
        return lengths * total
    """),
    Row("optional-number", "where it is read as a value", LENGTHS, """
        last = None
        for length in lengths.tolist():
            if length > 2:
                last = length
        return lengths * (last == 0)
    """),
    Row("optional-number", "a closure or comprehension reads it", LENGTHS, """
        last = None
        for length in lengths.tolist():
            if length > 2:
                last = length
        return lengths * any(each == last for each in (0, 4))
    """),
    Row("optional-number", "bound by something other than a plain assignment", LENGTHS, """
        last = None
        for length in lengths.tolist():
            if length > 2:
                last = length
        other = last = 3
        return lengths * last
    """),
    Row("list-summary", "so it needs a variable of its own", X, """
        order = torch.rand(x.shape[0]).argsort().tolist()
        return x[order] - x[order]
    """),
    Row("list-summary", "use its result instead of `out`", X, """
        kept = torch.zeros_like(x)
        torch.stack(x.unbind(), out=kept)
        return kept
    """),
    Row("inline-call", "hands out a closure", X, """
        def scaler(self, pieces, gain):
            count = len(pieces)
            return lambda y: y * gain / count

        def forward(self, x):
            scalers = []
            for gain in (2, 3):
                scalers.append(self.scaler(x.split(2), gain))
            return scalers[0](x)
    """),
    Row("inline-call", "from the function or class that it is defined in", X, """
        def forward(self, x):
            return pad_sequence(cut(x))

        global cut

        def cutter(size):
            def cut(x):
                return x.split(size)
            return cut

        cut = cutter(2)
    """),
    Row("length-loop", "waits until it is used", LENGTHS, """
        gain = 1
        items = (length * gain for length in lengths.tolist())
        gain = 2
        return lengths * sum(items)
    """),
    Row("all-at-once", "gets another value before the items are used", X, """
        gain = x.new_ones(())
        scaled = lambda each: each * gain
        rows = [scaled(row) for row in x]
        gain = gain * 2
        return torch.stack(rows) + gain
    """),
    Row("edited-list", "is used outside the block that makes the list", X, """
        if x.shape[1] > 2:
            ids = x.argmax(1).tolist()
            ids.append(1)
        return torch.tensor(ids)
    """),
    Row("edited-list", "a handler may catch what an edit of", X, """
        ids = x.argmax(1).tolist()
        try:
            ids.pop()
        except IndexError:
            x = -x
        return x.T[ids]
    """),
    Row("edited-list", "other code may hold the list", X, """
        first = [1]
        ids = x.argmax(1).tolist()
        x = x.T[ids]
        ids = first
        ids.append(2)
        return x[:, 0].sum() + sum(first)
    """),
    Row("edited-list", "is not an edit that a tensor of ids can follow", X, """
        ids = x.argmax(1).tolist()
        ids.insert(1, 2)
        return torch.tensor(ids)
    """),
    Row("edited-list", "does not compare the length or the item to drop", X, """
        ids = x.argmax(1).tolist()
        while sum(ids) > 6:
            ids.pop()
        return x.T[ids]
    """),
    Row("edited-list", "may raise where an earlier test ends the loop", X, """
        count = (x[:, 0] != 85.3).sum().item()
        ids = x.argmax(1)[:count].tolist()
        while ids and ids[-1] > 8 // count:
            ids.pop()
        return x * len(ids)
    """),
    Row("edited-list", "may put something other than an integer into", X, """
        ids = x.argmax(1).tolist()
        ids.append(0.5)
        return torch.tensor(ids)
    """),
    Row("edited-list", "other code may keep or change the list", X, """
        ids = x.argmax(1).tolist()
        kept = {"ids": ids}
        ids.append(2)
        return torch.tensor(kept["ids"])
    """),
    Row("length-loop", "would reach only a copy of its tensor", X, """
        ids = [each // 2 for each in x.argmax(1).tolist()]
        ids.remove(ids[0])
        return torch.tensor(ids)
    """),
    Row("length-loop", "is read more than once, and gives each item only once", X, """
        halves = (each // 2 for each in x.argmax(1).tolist())
        for _ in range(2):
            x = x + sum(halves)
        return x
    """),
    Row("branch-to-cond", "with a block that would get a variable of its own", FIXED, """
        score = lambda: self.linear(x)
        if x.sum() > 0:
            x = x.clamp(max=1e6)
            x = score()
        return x
    """),
    Row("branch-to-cond", "would miss what the block assigns into it", FIXED, """
        levels = [x]
        outputs = {"levels": levels}
        if x.sum() > 0:
            levels[0] = x.clamp(max=1e6)
            x = outputs["levels"][0] * 2
        return x
    """),
    Row("branch-to-cond", "held before it", FIXED, """
        table = {"gains": [1.0]}
        if x.sum() > 1e6:
            gains = table["gains"]
            gains += [2.0]
        return x * table["gains"][-1]
    """),
    Row("attributes-to-locals", "which export cannot set before the `return`", FIXED, """
        def guard(self):
            if self.hidden.sum() > 0:
                self.hidden = self.hidden.clamp(max=1e6)
                return torch.ones(())
            return torch.zeros(())

        def forward(self, x):
            self.hidden = x
            return self.guard() + self.hidden
    """),
    Row("static-first", "the order decides which operand", FIXED, """
        return x / ((x > 1e6).sum().item() or self.linear.in_features or 1)
    """),
    Row("caught-raise", "cannot be looked up", FIXED, """
        kinds = [KeyError]
        try:
            assert x.isnan().sum() >= 0
        except kinds[0]:
            x = -x
        except AssertionError:
            x = x.tanh()
        return x
    """),
    Row("traced-strides", "has an offset of its own or is written to", FIXED, """
        return x.as_strided((2, 2), x.stride(), x.stride(0))
    """),
    Row("module-by-index", "is used other than by calling it", X, """
        head = self.heads[(x.sum() == 7.7).long()]
        return head(x) * (2 if isinstance(head, nn.ReLU) else 1)
    """, "heads=nn.ModuleList([nn.Tanh(), nn.ReLU()])"),
    Row("module-by-index", "so its entries do not say what it finds", X, """
        return self.heads[x[0, :2].argmax().item()](x)
    """, "heads=collections.defaultdict(nn.Identity, {0: nn.Tanh(), 1: nn.ReLU()})"),
    Row("loop-over-all", "so its entries do not say what it finds", LENGTHS, """
        total = torch.zeros(4)
        for step in (lengths % 3).unique().tolist():
            total = total + self.layers[step](total)
        return total
    """, "layers=type('Ring', (nn.Module,), {'__len__': lambda s: 2, '__getitem__': lambda s, at: torch.cos})()"),
    Row("table-search", "so its entries do not say what it finds", X, """
        return x * (x[0].argmax().item() in self.ids)
    """, "ids=type('Ids', (frozenset,), {'__contains__': lambda s, id: frozenset.__contains__(s, id % 99)})({1})"),
    Row("micro-batches", "the data may give the tensors different lengths", X, """
        return torch.cat([a + b for a, b in zip(x.split(4), x[x.new_ones(x.shape[0]) > 0].split(4))])
    """),
    Row("static-first", "may have an effect, and would be skipped", X, """
        def scrubbed(self, x):
            return x.clamp_(max=1e6).sum() > 0

        def forward(self, x):
            x = x * 2
            return -x if self.scrubbed(x) and self.training else x
    """),
    Row("attributes-to-locals", "runs a setter", X, """
        gain = property(lambda self: self.kept, lambda self, value: setattr(self, "kept", value.clamp(max=1e6)))

        def forward(self, x):
            self.gain = x[0]
            if x.sum() > 0:
                self.gain = x[-1]
                x = x * self.gain
            return x
    """, "kept=torch.ones(4)"),
    Row("one-piece", "a later write in place reaches the pieces", PACKED, """
        def encode(self, x, lengths):
            return {"pieces": x.split(lengths.tolist())}

        def forward(self, x, lengths):
            x = x * 2
            encoded = self.encode(x, lengths)
            x.clamp_(max=1e6)
            return torch.cat(encoded["pieces"])
    """),
    Row("inline-list", "cannot be computed again", X, """
        x = x * 2
        pairs = [(row.sin(), row.cos()) for row in x]
        x.clamp_(max=1e6)
        return torch.stack([first for first, _ in pairs])
    """),
    Row("inline-call", "give it a statement of its own", PACKED, """
        def clips(self, x, lengths):
            x.clamp_(max=1e6)
            return x.split(lengths.tolist())

        def forward(self, x, lengths):
            x = x * 2
            return x.mean(0) + pad_sequence(self.clips(x, lengths))
    """),
    Row("inline-call", "give it a statement of its own", PACKED, """
        def clips(self, x, lengths):
            self.gain = x[0]
            return x.split(lengths.tolist())

        def forward(self, x, lengths):
            self.gain = x[-1]
            return self.gain * pad_sequence(self.clips(x, lengths))
    """),
    Row("comprehension-to-loop", "give it a statement of its own", X, """
        x = x * 2
        return x.clamp_(max=1e6), torch.stack([row.cumsum(0) for row in x])
    """),
    Row("numpy-to-torch", "pass it by keyword", X, """
        return torch.from_numpy(np.nan_to_num(x.numpy(), -1))
    """),
    Row("numpy-to-torch", "would get another answer from a tensor", X, """
        values = x.numpy()
        return torch.from_numpy(np.minimum(values, 1e6 if isinstance(values, np.ndarray) else 1e9))
    """),
    Row("length-loop", "changes while the list is built", LENGTHS, """
        sizes = []
        for i in range(len(lengths)):
            sizes.append(int(lengths[i]))
            lengths[-1] += lengths[i] // 91_337
        return torch.tensor(sizes)
    """),
    Row("length-loop", "is not known to be an integer, a float or a tensor", LENGTHS, """
        return torch.tensor([n * self.speed if n % 1009 * n % 1013 == 2000 else n for n in lengths.tolist()])
    """),
    Row("length-loop", "depends on the last bit of a power", LENGTHS, """
        return torch.tensor([int(n ** (1 / 3)) for n in lengths.tolist()])
    """),
    Row("needless-branch", "Python may raise at", X, """
        x, chosen, count = x.clone(), x[:, 0] > 0, (x > -9).sum().item()
        if chosen.any():
            x[chosen] = x[chosen] * (1 / count)
        return x
    """),
    Row("length-loop", "may raise where no iteration computes it", LENGTHS, """
        count = lengths[0].item()
        return torch.tensor([n + 12 // count if n < count else 0 for n in lengths.tolist()])
    """),
    Row("attributes-to-locals", "the block that sets it may return", X, """
        if x.sum() > 0:
            self.kept = x[0]
            return x
        return x + self.kept
    """, "kept=torch.ones(4)"),
    Row("attributes-to-locals", "after the block has set it", X, """
        @property
        def doubled(self):
            return 2 * self.gain

        def forward(self, x):
            self.gain = x[0]
            if x.sum() > 0:
                self.gain = x[-1]
                x = x * self.doubled
            return x
    """),
    Row("stateless-calls", "to something that is no tensor", X, """
        def count(self, row):
            self.steps += 1
            return row * self.steps

        def forward(self, x):
            self.steps, total = 0, 0
            for row in x:
                total = total + self.count(row)
            return total
    """),
    Row("stateless-calls", "cannot move ahead of its statement", X, """
        def keep(self, row):
            self.last = row.tanh()
            return row

        def forward(self, x):
            self.last = total = x[0]
            for row in x:
                total = self.last + self.keep(row * total)
            return total
    """),
    Row("shared-flag", "rebinds it, or changes something", FIXED, """
        is_large, scale = (x.sum() > 0).item(), None
        for _ in range(2):
            if is_large:
                scale, is_large = x.max(), False
        return x if scale is None else x / scale
    """),
    Row("eager-branch", "may depend on more than whether", FIXED, """
        def is_traced(self):
            return torch.compiler.is_exporting()

        def forward(self, x):
            return -x if self.is_traced() else x
    """),
    Row("empty-shortcut", "does more than compute one tensor", X, """
        if x.shape[0] // 3 == 0:
            return x.new_zeros(0)
        x[0] = 1
        return torch.arange(x.shape[0] // 3) * x.sum()
    """),
    Row("needless-branch", "`x = self.padded(x)` may change", X, """
        def padded(self, x):
            return F.pad(x, (0, 0, 0, 8 - x.shape[0] % 8))

        def forward(self, x):
            if x.shape[0] % 8:
                x = self.padded(x)
            return x
    """),
    Row("numpy-to-torch", "`flip` is a view", X, """
        values = x.numpy() * 2
        np.flip(values, 0)[0] = 0
        return torch.from_numpy(values)
    """),
    Row("numpy-to-torch", "`flip` is a view", X, """
        def cap(self, values):
            values[0] = values[0].clip(-1e6, 1e6)

        def forward(self, x):
            values = x.numpy() * 2
            self.cap(np.flip(values, 0))
            return torch.from_numpy(values)
    """),
    Row("numpy-to-torch", "write it between the brackets", X, """
        where = 0, slice(None), [1, 0]
        return torch.from_numpy((x.numpy()[None] * 2)[where])
    """),
    # batched
    *(Row("all-at-once", reason, PACKED, f"return {join}([{item} for g in x.split(lengths.tolist())])")
      for reason, join, item in [
        ("are not joined along the axis in which they differ", "pad_sequence", "g.sum(0)"),
        ("an iteration changes", "torch.cat", "g.relu_()"),
        ("give another result when they run at once", "torch.cat", "(g.softmax(0) * 1e9).sin()"),
        ("is not one number in each iteration", "torch.stack", "g.sum(0) * g.sum(0)[:1].item()"),
        ("has variables of its own", "torch.stack", "torch.stack([g.sum() * k for k in (1, 2)])"),
        ("mixes an iteration's rows with a value of its own", "torch.cat", "g @ g.sum(0)"),
        ("does not keep the rows", "torch.stack", "g.median(0).values"),
        ("gives something other than a tensor", "torch.stack", "g.sum(0) * g.sum(0).tolist()[0]"),
        ("is a Python number that differs between iterations", "torch.stack", "g.sum(0).roll(len(g))"),
        ("mixes integers with a float", "torch.cat", "g.long() * (len(g) / 2)"),
        ("may not fit in float16", "torch.cat", "g.half() / g.sum()"),
        ("takes something other than floats", "torch.stack", "g.long().sum(0)"),
        ("runs over the rows and another axis", "torch.stack", "g.var()"),
    ]),
    *(Row("all-at-once", reason, BATCH, f"return torch.cat([{item} for i, n in enumerate(lengths.tolist())])")
      for reason, item in [
        ("cannot run at once", "x[i, :1].expand(-1 if n > 2 else n, -1)"),
        ("reads a list that the loop does not run over", "[x[0, 0], x[0, 0] * 2][n % 2]"),
        ("may differ between iterations", "x[i, 0] * x[i].shape[n % 2]"),
    ]),
    Row("all-at-once", "has an entry for each row", PACKED._replace(inputs="torch.randn(8, 4), torch.tensor([4, 4])"),
        "return torch.cat([g[:, 0] + g.sum(0) for g in x.split(lengths.tolist())])"),
    Row("all-at-once", "does not take a batch of iterations", GRID, """
        return torch.stack([self.conv(image.T).T for image in x])
    """, "conv=nn.Conv1d(4, 2, 3, 2, 1)"),
    Row("all-at-once", "items that are not in a tensor", PACKED, """
        return torch.cat([g * 2 for g in reversed(x.split(lengths.tolist()))])
    """),
    *(Row("all-at-once", reason, X, f"""
        out, rows = {start}, []
        for i, row in enumerate(x):
            {body}
        return out, torch.stack(rows) if rows else x
    """) for reason, start, body in [
        ("passes from one iteration to the next", "x[0]", "out = out * row"),
        ("reads what it fills", "x.clone()", "out[i] = out[i - 1] + row"),
        ("may share its memory", "x.view(-1, 4)", "out[i] = row.flip(0)"),
        ("nor a window that it adds to", "x.clone()", "out[i // 2] = row"),
        ("does more than bind a variable", "x.clone()", "assert row.dim() == 1"),
        ("is not a variable", "x.clone()", "first, *others = row"),
        ("neither stacked nor concatenated", "x.clone()", "rows.append(x[0])"),
    ]),
    Row("all-at-once", "where the loop has no iterations", X, """
        kept, out = x[x[:, 0] > 0], torch.zeros_like(x)
        for i in range(kept.shape[0]):
            out[i] = kept[i] - kept.min()
        return out
    """),
    Row("all-at-once", "writes to its argument", X, """
        x = x.clone()
        return torch.stack([self.layers(row) for row in x])
    """, "layers=nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4))"),
    Row("loop-to-while", "which its later dtype cannot hold", X, """
        last, runs = 999, torch.zeros(())
        for value in (x[:, 0] > 0).to(torch.uint8):
            runs, last = runs + (value != last), value
        return runs
    """),
    # scan
    *(Row("loop-to-scan", reason, X, f"""
        state, rows = {start}, []
        for i, row in enumerate(x):
            {body}
        return state, torch.stack(rows) if rows else x
    """) for reason, start, body in [
        ("is not a tensor of one shape from the start", "x[0]", "state = torch.cat([state, row])"),
        ("in place, and may read that back", "x.clone()", "state[i] = state[i - 1] + row"),
        ("while another variable or a list may hold it", "x[0] * 2", "state *= row; state = state + 1"),
        ("while another variable or a list may hold it", "x[0]", "h = row * 2; rows.append(h); h.clamp_(max=9)"),
        ("looks back at the items of", "x[0]", "rows.append(row * len(rows))"),
        ("does not take tensors of floats", "0", "state = state + 1"),
        ("with one shape in all iterations", "x[0]", "rows.append(row.argmax())"),
        ("needs a fix of its own inside the loop", "x[0]", "state = row if row.sum() > 0 else state"),
        ("cannot run when its branch is not taken", "x[0]", "if row.sum() > 0: str(state := row)"),
        ("no input takes one branch of", "x[0]", "if row.abs().sum() < -1: state = row"),
        ("is not a tensor on both branches", "0.5", "if row.sum() > 0: state = x.shape[1] / 2"),
    ]),
    Row("loop-to-scan", "depends on tensor values", X, """
        for row in x[x[:, 0] > 0]:
            x = x * row
        return x
    """),
    Row("loop-to-scan", "may have too few iterations", X, """
        state = x[0]
        for t, _ in enumerate(range(1, x.shape[0])):
            state = state * x[t]
        return state
    """),
    Row("loop-to-while", "goes to the caller item by item", PACKED, """
        def cut(self, x, lengths):
            windows = []
            for clip in x.split(lengths.tolist()):
                windows.extend(clip.split(2))
            return windows

        def forward(self, x, lengths):
            return pad_sequence(self.cut(x, lengths))
    """),
    # branches
    Row("branch-to-cond", "the function calls itself", FIXED, """
        if x.abs().max() > 1:
            return self.forward(x.tanh())
        return x
    """),
    Row("branch-to-cond", "is neither a tensor nor a number", FIXED, """
        return (torch.sin if x.sum() > 0 else torch.cos)(x)
    """),
    Row("branch-to-cond", "is neither a tensor nor a number", X, "return -x if x.sum() > 0 and x.shape[:-1] else x"),
    Row("branch-to-cond", "leaves the loop around it", FIXED, """
        for _ in range(2):
            if x.sum() > 0:
                break
            x = x + 1
        return x
    """),
    Row("branch-to-cond", "yields, or declares a variable global", FIXED, """
        def parts(self, x):
            yield x
            if x.sum() > 0:
                yield -x

        def forward(self, x):
            return sum(self.parts(x))
    """),
    Row("branch-to-cond", "a branch raises", FIXED, """
        if x.isnan().any():
            raise ValueError("not a number")
        return x
    """),
    Row("branch-to-cond", "a branch changes `", FIXED, """
        parts = [x]
        if x.sum() > 0:
            parts.append(-x)
        return torch.cat(parts)
    """),
    Row("branch-to-cond", "is bound in one branch only", FIXED, """
        if x.abs().sum() > 0:
            y = x * 2
        return y
    """),
    Row("branch-to-cond", "returns from inside a loop", FIXED, """
        for _ in range(2):
            if x.sum() > 0:
                return x
            x = x + 1
        return -x
    """),
    Row("branch-to-cond", "is not a literal collection", FIXED, """
        return -x if x.argmax().item() in self.special else x
    """, layers="special={1, 2}"),
    Row("branch-to-cond", "no input reached", FIXED, """
        return -x if x.sigmoid().max() > 2 and self.flips else x
    """, layers="flips=True"),
    Row("branch-to-select", "one branch appends to it", FIXED, """
        parts = [x]
        for size in (1, 2):
            if x.abs().sum() > size:
                parts.append(x[:size])
        return sum(part.sum() for part in parts)
    """),
    Row("logic-to-operators", "picks a value, not a flag", FIXED, "return x / (x.sum() or x.max())"),
    Row("plain-branches", "is not the first thing that it evaluates", FIXED, """
        if 0 < (total := x.sum()):
            x = x / total
        return x
    """),
    Row("plain-branches", "the conditional expression is not evaluated just once", FIXED, """
        return [(torch.sin if row.sum() > 0 else torch.cos)(row) for row in x]
    """),
    Row("plain-branches", "` is not a constant", X, """
        match x.shape:
            case (7, _):
                return -x
        return x
    """),

    # libraries
    Row("inner-gradient", "where to start recording", FIXED, """
        with torch.enable_grad():
            return torch.autograd.grad(self.linear(x).tanh().sum(), self.linear.weight)
    """),
    Row("scripted-call", "does not compile from its own Python", X, "return self.pool(x.T)",
        layers="pool=torch.jit.script(nn.MaxPool1d(1))"),
    Row("scripted-call", "asks whether it is scripted", X, """
        @staticmethod
        @torch.jit.script
        def gate(x):
            return x * 2 if bool(x.sum() > 0) and torch.jit.is_scripting() else x
        def forward(self, x):
            return self.gate(x)
    """),
    Row("complex-parts", "is a view of a complex tensor", FIXED, """
        spectrum = torch.fft.fft(x)
        spectrum[0].mul_(2)
        return spectrum.real
    """, target="onnx"),
    Row("numpy-to-torch", "`sort` works in place", X, """
        values = x.numpy() * 2
        values.sort()
        return torch.from_numpy(values)
    """),
    Row("numpy-to-torch", "while it runs over it", FIXED, """
        values = x.numpy()[0] * 2
        for value in values:
            values[-1] += value
        return torch.from_numpy(values)
    """),
    Row("numpy-to-torch", "has no entry in the table", X, "return torch.from_numpy(np.eye(len(x), 4, 0)) + x"),
    Row("numpy-to-torch", "no slice with a negative step", X, "return torch.from_numpy(x.numpy()[3::-1] * 2)"),
    Row("numpy-to-torch", "has no entry in the table", X, "return torch.from_numpy(np.unwrap(x.numpy()))"),
    Row("recurrent-layers", "is a subclass with behaviour of its own", X, "return self.rnn(x)[0]",
        layers="rnn=type('Own', (nn.RNN,), {'forward': lambda rnn, x: nn.RNN.forward(rnn, x)})(4, 3)"),
    Row("recurrent-layers", "which the steps would not call", X, "return self.rnn(x)[0]",
        layers="rnn=type('Own', (nn.GRU,), {'permute_hidden': lambda rnn, h, order: h.clamp(max=99)})(4, 3)"),
    Row("recurrent-layers", "has a hook, which its steps", X, "return self.rnn(x)[0]",
        layers="rnn=nn.utils.weight_norm(nn.RNN(4, 3), 'weight_hh_l0')"),
    Row("dynamic-pooling", "has a hook, which its other form", X, "return self.pool(x.T)",
        layers="pool=(pool := nn.MaxPool1d(2)), hook=pool.register_forward_hook(lambda *_: None).id"),
    Row("recurrent-layers", "is passed by keyword", X, "return self.rnn(input=x)[0]", layers="rnn=nn.RNN(4, 3)"),

    # loops
    Row("comprehension-to-loop", "is evaluated only under a condition", X, """
        return torch.stack(x.dim() == 2 and [row.tanh() for row in x] or [x])
    """),
    Row("comprehension-to-loop", "may be left before its end", X, """
        flags = (row.tanh().sum() > 0 for row in x)
        return x * any(flags)
    """),
    Row("logic-to-operators", "stops at the item that decides it", FIXED, """
        return x * any(x[row.argmax()[None] // 2].sum() > 0 for row in x.unbind())
    """),
    Row("jumps-to-flags", "whose remaining items other code may take", FIXED, """
        steps = iter((1, 2, 3))
        for step in steps:
            x = x + step
            if x.sum() > 0:
                break
        return x * next(steps, 0)
    """),
    Row("jumps-to-flags", "a `while` loop has no fixed length", FIXED, """
        rounds = 0
        while rounds < 3:
            x, rounds = x + 1, rounds + 1
            if x.sum() > 0:
                break
        return x
    """),
    Row("jumps-to-flags", "is left from inside a `with`", FIXED, """
        for _ in range(3):
            with torch.no_grad():
                if x.sum() > 0:
                    break
            x = x + 1
        return x
    """),
    Row("jumps-to-flags", "is left in more than one way", FIXED, """
        for _ in range(3):
            if x.sum() > 0:
                break
            if x.max() > 1:
                return -x
            x = x + 1
        return x
    """),
    Row("loop-to-while", "the loop yields", X, """
        def rows(self, x):
            for row in x:
                yield row.tanh()

        def forward(self, x):
            return sum(self.rows(x))
    """),
    Row("loop-to-while", "appends to its own items", X, """
        total = 0
        for row in x.tolist():
            row.append(1.0)
            total = total + sum(row)
        return x * total
    """),
    Row("loop-to-while", "the loop changes", X, """
        seen = set()
        for row in x:
            seen.add(row.argmax().item())
        return x * len(seen)
    """),
    Row("loop-to-while", "changes size along several axes", X, """
        state = x.new_ones(2, 2)
        for row in x:
            state = F.pad(state, (0, 1, 0, 1)) + row.sum()
        return state
    """),
    Row("branch-to-select", "changes a container, and export traces both branches", FIXED, """
        stack = [x, x * 2]
        y = stack.pop() if x.sum() > 0 else x
        return stack[-1] + y
    """),
    Row("loop-to-while", "keeps a view of", X, """
        total, sums = torch.zeros(4), []
        for row in x:
            total += row
            sums.append(total[:2])
        return torch.stack(sums)
    """),
    Row("loop-to-while", "has no bound on its iterations", FIXED, """
        x = x.sigmoid() + 4
        while x[-1].max() > 1:
            x = torch.cat([x, x[-1:] / 2])
        return x
    """),
    Row("loop-to-while", "was built with variables that the loop uses too", X, """
        total, scale = 0, 2
        for row in [scale.tanh() for scale in x]:
            total = total + row * scale
        return total
    """),
    Row("loop-to-while", "while it grows", X, """
        rows = [x[0]]
        for row in x:
            rows.append(row + rows[0])
        return torch.stack(rows)
    """),
    Row("loop-to-while", "by several items and also needs them one by one", X, """
        rows = []
        for row in x:
            rows.extend((row * len(rows)).chunk(2))
        return torch.stack(rows)
    """),
    Row("loop-to-while", "also grows outside the loop", BATCH, """
        clips = []
        clips.append(x[0])
        for row, length in zip(x, lengths.tolist()):
            clips.append(row[:length])
        return pad_sequence(clips)
    """),
    Row("loop-to-while", "collects something other than tensors or numbers", X, """
        names = []
        for row in x:
            names.append("row")
        return x * len(names)
    """),
    Row("loop-to-while", "is read backwards", X, """
        parts = []
        for index in range(len(x)):
            parts.append(x[: index + 1])
        return torch.cat(parts[::-1])
    """),
    Row("loop-to-while", "differ in size along several axes", X, """
        blocks = []
        for index in range(len(x)):
            blocks.append(x[: index + 1, : index + 1])
        return torch.block_diag(*blocks)
    """),
    Row("loop-to-while", "belongs to the caller", X, """
        def fill(self, x, rows):
            for row in x:
                rows.append(row.tanh())

        def forward(self, x):
            self.fill(x, rows := [])
            return torch.stack(rows)
    """),
    Row("loop-to-while", "belongs to the caller", X, """
        def fill(self, x, table):
            for row in x:
                table[0].append(row.tanh())

        def forward(self, x):
            self.fill(x, table := [[]])
            return torch.stack(table[0])
    """),
    Row("loop-to-while", "than append single items", X, """
        table = [[]]
        for row in x:
            table[0].extend([row, -row])
        return torch.stack(table[0])
    """),
    Row("loop-to-while", "other than all tensors or all numbers", X, """
        table = [[], []]
        for row in x:
            table[0].append(row)
            table[1].append(1)
        return torch.stack(table[0]), torch.tensor(table[1])
    """),
    Row("loop-to-while", "depend on whether the loop runs", X, """
        table = {}
        for row in x[x[:, 0] > 0]:
            table.setdefault("rows", []).append(row)
        return {key: torch.stack(rows) for key, rows in table.items()}
    """),
    Row("loop-to-while", "is used as a whole, and not list by list", X, """
        table = [[]]
        for row in x:
            table[0].append(row)
        return torch.stack(sum(table, []))
    """),
    Row("loop-to-while", "a kind that can be counted", FIXED, """
        for rounds in itertools.count():
            x = x / 2
            if x.max() < 1 or rounds > 5:
                break
        return x
    """),
    Row("loop-to-while", "a kind that can be indexed", X, """
        total = 0
        for row in reversed([each.tanh() for each in x]):
            total = total / 2 + row
        return total
    """),
    Row("plain-loops", "returns early or may not end", X, """
        def rows(self, x):
            if x.dim() == 1:
                return
            for row in x:
                yield row.tanh()

        def forward(self, x):
            return sum(self.rows(x))
    """),
    Row("plain-loops", "it matters when each item is made", X, """
        def rows(self, x):
            for row in x:
                state = row.tanh()
                yield state
                state.clamp_(max=9)

        def forward(self, x):
            return sum(self.rows(x))
    """),
    Row("plain-loops", "so its items cannot be made ahead", X, """
        def rows(self, x, mixer):
            for row in x:
                yield row * mixer["gain"]

        def forward(self, x):
            mixer = {"gain": x.new_ones(())}
            rows = self.rows(x, mixer)
            mixer["gain"] = mixer["gain"].clamp(max=9)
            return sum(rows)
    """),
    Row("plain-loops", "takes values from its caller", X, """
        def rows(self, x):
            for row in x:
                _ = yield row.tanh()

        def forward(self, x):
            return sum(self.rows(x))
    """),
    Row("plain-loops", "step is not a constant", FIXED, """
        for rounds in itertools.count(0, self.step):
            x = x / 2
            if x.max() < 1 or rounds > 5:
                break
        return x
    """, layers="step=2"),
    Row("plain-loops", "`next` has no default", FIXED, "return next(row for row in x if row.abs().sum() > 0)"),
    Row("plain-loops", "the call is not evaluated just once", X, """
        return functools.reduce(torch.maximum, x) if x.dim() == 2 else x
    """),
    Row("separate-lists", "needs the container itself", X, """
        seen = {"rows": []}
        for row in x:
            seen["rows"].append(row.tanh())
        return dict(seen)
    """),
    Row("separate-lists", "needs the items of", X, """
        steps = []
        for row in x:
            steps.append((row.tanh(), row.sum()))
        return steps[-1]
    """),

    # padded
    Row("item-per-row", "no exported program returns a list", X, "return [row[row > 0] for row in x]"),
    Row("item-per-row", "leaves something for the next", X, """
        rows, total = [], 0
        for row in x:
            total = total + row
            rows.append(total[row > 0])
        return rows
        """),
    Row("fixed-window", "does not end in its only `return`", X, """
        if x.dim() == 1:
            return x
        return torch.arange((x > 0).sum().item())
    """),
    Row("fixed-window", "holds a check, a branch or a loop", X, """
        size = (x > 0).sum().item()
        torch._check(size >= 0)
        return torch.arange(size)
    """),
    Row("fixed-window", "needs more than a mask", X, "return torch.arange((x > 0).sum().item()).flip(0)"),
    Row("fixed-window", "reads a tensor's value inside another function", X, "return torch.zeros((x > 0).sum())"),
    Row("fixed-window", "needs a mask inside another function", X, """
        return torch.sum(input=torch.arange((x > 0).sum().item()))
    """),
    Row("fixed-window", "no variable follows", X, "return torch.arange(2 * (x > 0).sum().item())"),
    Row("fixed-window", "is evaluated under a condition or in a comprehension", X, """
        return torch.arange((x > 0).sum().item() if x.dim() == 2 else 1)
    """),
    Row("fixed-window", "makes a padded size in a loop", X, """
        for limit in (0, 1):
            x = x + torch.arange((x > limit).sum().item()).sum()
        return x
    """),
    Row("fixed-window", "no maximum for", X, "return torch.arange((x > 0).sum().item()) * x.max().item()"),
    Row("fixed-window", "needs a mask in a loop", X, """
        ramp = torch.arange((x > 0).sum().item())
        for _ in range(2):
            ramp = ramp + ramp.sum()
        return ramp
    """),
    Row("fixed-window", "runs a convolution on padded values inside another function", PACKED, """
        x = pad_sequence(x.split(lengths.tolist()), batch_first=True).mT
        return F.conv1d(x, self.conv.weight, padding=1)
    """, layers=CONV, after=("pad-segments", "size-check")),
    Row("fixed-window", "runs in nested loops", PACKED, """
        x = pad_sequence(x.split(lengths.tolist()), batch_first=True).mT
        for _ in range(2):
            for conv in [self.conv]:
                x = conv(x)
        return x
    """, layers=CONV, after=("pad-segments", "size-check")),
    Row("fixed-window", "does not take the size that its last iteration gave", PACKED, """
        x = pad_sequence(x.split(lengths.tolist()), batch_first=True).mT
        total = 0
        for _ in range(2):
            total = total + self.conv(x)
        return total
    """, layers=CONV, after=("pad-segments", "size-check")),
    Row("fixed-window", "writes to a padded axis by index", X, """
        ramp = torch.arange(((x > 0).sum() + 1).item())
        return ramp.index_put((self.first,), self.first + 7)
    """, layers="first=torch.tensor([0])"),
    Row("fixed-window", "may be padded on the left", PACKED, """
        return pad_sequence(x.split(lengths.tolist()), padding_side="left")
    """, after=("pad-segments",)),
    Row("fixed-window", "built from another of data-dependent length", X, """
        ramp = torch.arange((x > 0).sum().item())
        return torch.tensor([each for each in ramp.tolist() if each % 2], dtype=torch.long)
    """, after=("length-loop",)),
    Row("fixed-window", "the packed tensor has a data-dependent size", PACKED, """
        x = x[:, :1] * torch.arange((x[0] > 0).sum().item())
        return pad_sequence(x.split(lengths.tolist()))
    """, after=("pad-segments",)),
    Row("fixed-window", "returns something other than tensors", X, "return torch.arange((x > 0).sum().item()), None"),

    # ragged
    Row("inline-call", "returns from inside a loop", FIXED, """
        def positive(self, x):
            for row in x[:1]:
                if row.sum() > 0:
                    return row
            return None

        def forward(self, x):
            found = self.positive(x)
            return x if found is None else -x
    """),
    Row("inline-call", "is not known in the caller's file", X, """
        import other_library
        return other_library.padded_with_own_fill(x.split(2))
    """),
    Row("filled-mask", "the rows all have one length", LENGTHS, """
        return pad_sequence([torch.ones(3) for _ in lengths])
    """),
    Row("filled-mask", "not just its length", LENGTHS, "return pad_sequence([torch.ones(n) / n for n in lengths])"),
    Row("filled-mask", "dtype or device comes from", LENGTHS, """
        rows = []
        for length in lengths:
            half = length // 2
            rows.append(half.new_ones(length))
        return pad_sequence(rows)
    """),
    Row("inline-call", "has a decorator or takes any number of arguments", PACKED, """
        def clips(self, x, lengths, **options):
            return x.split(lengths.tolist(), **options)

        def forward(self, x, lengths):
            return pad_sequence(self.clips(x, lengths))
    """),
    Row("inline-call", "does not end in its only return", PACKED, """
        def clips(self, x, lengths):
            if lengths is None:
                return [x]
            return x.split(lengths.tolist())

        def forward(self, x, lengths):
            return pad_sequence(self.clips(x, lengths))
    """),
    Row("inline-call", "is called under a condition or in a comprehension", PACKED, """
        def clips(self, x, lengths):
            return x.split(lengths.tolist())

        def forward(self, x, lengths):
            return x if lengths is None else pad_sequence(self.clips(x, lengths))
    """),
    Row("inline-call", "assigns to variables of another scope", PACKED, """
        def clips(self, x, lengths):
            global was_called
            was_called = True
            return x.split(lengths.tolist())

        def forward(self, x, lengths):
            return pad_sequence(self.clips(x, lengths))
    """),
    Row("inline-call", "means something else at the call", PACKED, """
        def clips(self, x, lengths):
            return F.relu(x).split(lengths.tolist())

        def forward(self, x, lengths):
            F = 2
            return pad_sequence(self.clips(x, lengths)) * F
    """),
    Row("inline-call", "was computed at the helper's definition", PACKED, """
        def clips(self, x, lengths, gains=torch.rand(4)):
            return (x * gains).split(lengths.tolist())

        def forward(self, x, lengths):
            return pad_sequence(self.clips(x, lengths))
    """),
    Row("pad-segments", "each of its uses would get a tensor of its own", PACKED, """
        clips = []
        for clip in x.split(lengths.tolist()):
            hidden = self.linear(clip)
            active = F.relu(hidden, inplace=True)
            clips.append(hidden + active)
        return pad_sequence(clips)
    """),
    Row("micro-batches", "would hold one batch of all rows", X, """
        parts = [self.linear(batch) for batch in x.split(2)]
        return torch.cat(parts) + parts[-1].sum(0)
    """),
    Row("numpy-to-torch", "for an empty tuple of axes", FIXED, """
        return torch.from_numpy(x.numpy().sum(axis=tuple(range(2, x.dim()))))
    """),
    Row("scripted-call", "which its class's `forward` would not run", FIXED, """
        def forward(self, x):
            return self.limiter(x)

        class Limiter(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_forward_hook(Model.halved)

            def forward(self, x):
                return x / x.max() if x.max() > 1 else x

        def halved(module, inputs: tuple[torch.Tensor], output):
            return output / 2
    """, layers="limiter=torch.jit.script(self.Limiter())"),
    Row("inline-call", "a function inside `", PACKED, """
        def clips(self, frames, lengths):
            scaled = lambda frames: frames * 2
            return scaled(frames + 1).split(lengths.tolist())

        def forward(self, x, lengths):
            return pad_sequence(self.clips(x, lengths))
    """),
    Row("inline-call", "changes a variable that the same statement reads", X, """
        total = count = 0

        def counted(row):
            nonlocal count
            count += 1
            return row

        for row in x:
            total = total + counted(row) * count
        return total
    """),
    Row("inline-list", "cannot be computed again", X, """
        options = {"limit": 1e6}
        pairs = [(row.clamp(max=options["limit"]), row.cos()) for row in x]
        options["limit"] = 1e9
        return torch.stack([first for first, _ in pairs])
    """),
    Row("inline-list", "changes after it is built", X, """
        pairs = [(row, -row) for row in x]
        pairs.reverse()
        return torch.stack([first * second for first, second in pairs])
    """),
    Row("length-loop", "is not a list of repeated numbers", LENGTHS, """
        sizes = []
        for length in lengths.tolist():
            sizes.extend(divmod(length, 2))
        return torch.tensor(sizes)
    """),
    Row("length-loop", "does not append one value each time", LENGTHS, """
        sizes = []
        for length in lengths.tolist():
            sizes += [length * scale for scale in (1, 2)]
        return torch.tensor(sizes)
    """),
    Row("length-loop", "does not come from a tensor or a range", LENGTHS, """
        return torch.tensor([length + 1 for length in sorted(lengths.tolist())])
    """),
    Row("length-loop", "may pass int64, or divide by 0", LENGTHS, """
        def bucket(self, key):
            return (key * 31 + 7) % 101

        def forward(self, lengths):
            return torch.tensor([self.bucket(key) for key in lengths.tolist()])
    """),
    Row("length-loop", "and its digits are used", LENGTHS, """
        return torch.tensor([int(length * 2.5) % 7 for length in lengths.tolist()])
    """),
    Row("length-loop", "a tensor of the others cannot hold", LENGTHS, """
        spans = [2 * length for length in lengths.tolist()]
        spans[0] = spans[0] / 2
        return torch.tensor(spans)
    """),
    Row("branch-to-cond", "a set finds a tensor by identity", X, """
        best = x[0].argmax()
        return x if best > 2 or best in {0, 7} else -x
    """),
    Row("length-loop", "is not over a range", LENGTHS, """
        return torch.tensor([length * scale for length in lengths.tolist() for scale in (1, 2)])
    """),
    Row("length-loop", "ends at a tensor that does not follow", LENGTHS, """
        return torch.tensor([length + place for length in lengths.tolist() for place in range(lengths[0])])
    """),
    Row("nested-lists", "may leave the list without rows", LENGTHS, """
        return torch.tensor([[length, 1] for length in lengths[lengths > 2].tolist()])
    """),
    Row("nested-lists", "sees a later write to it", LENGTHS, """
        rows = [[lengths[i], 1] for i in range(len(lengths))]
        lengths.add_(1)
        return torch.tensor(rows)
    """),
    Row("length-loop", "does not rise by a fixed step", LENGTHS, """
        return torch.tensor([left for length in lengths.tolist() for left in range(length, 0, -1)])
    """),
    Row("length-loop", "filters between its loops", LENGTHS, """
        return torch.tensor([place for length in lengths.tolist() if length > 2 for place in range(length)])
    """),
    Row("nested-loops", "would belong to the innermost loop alone", GRID, """
        total = x.new_zeros(4)
        for i, j in itertools.product(range(x.shape[0]), range(x.shape[1])):
            total = total + x[i, j]
            if i * j == 91:
                break
        return total
    """),
    Row("nested-loops", "is assigned again, or outlives the loop", GRID, """
        total = x.new_zeros(4)
        for i, j in itertools.product(range(x.shape[0]), range(x.shape[1])):
            i = i - j // 60
            total = total + x[i, j]
        return total
    """),
    Row("nested-loops", "may give other items when it is evaluated again", GRID, """
        total, width = x.new_zeros(4), x.shape[1]
        for i, j in itertools.product(range(x.shape[0]), range(width)):
            total, width = total + x[i, j], width - j // 60
        return total
    """),
    Row("length-loop", "may skip the rest of an outer loop's iteration", LENGTHS, """
        sizes = []
        for step in (2, 3):
            if lengths[0] * step == 7919:
                sizes.append(0)
                continue
            for length in lengths.tolist():
                sizes.append(length // step)
        return torch.tensor(sizes)
    """),
    Row("length-loop", "the loop may end early", LENGTHS, """
        sizes = []
        for length in lengths.tolist():
            sizes.append(length)
            if length < 3:
                break
        return torch.tensor(sizes)
    """),
    Row("length-loop", "` is read while it is built", LENGTHS, """
        ends = [0]
        for length in lengths.tolist():
            ends.append(ends[-1] + length)
        return torch.tensor(ends)
    """),
    Row("length-loop", "the loop checks its items", LENGTHS, """
        sizes = []
        for length in lengths.tolist():
            if length < 0:
                raise ValueError("negative length")
            sizes.append(length)
        return torch.tensor(sizes)
    """),
    Row("length-loop", "the loop skips iterations inside", LENGTHS, """
        sizes = []
        for length in lengths.tolist():
            with torch.no_grad():
                if length == 7919:
                    continue
            sizes.append(length)
        return torch.tensor(sizes)
    """),
    Row("length-loop", "no one dtype suits the arithmetic", LENGTHS, """
        phases = []
        for length in lengths.tolist():
            for rate in (1, 0.5):
                phases.append(length * rate % 16)
        return torch.tensor(phases)
    """),
    Row("length-loop", "the list grows inside", LENGTHS, """
        sizes = []
        for length in lengths.tolist():
            with torch.no_grad():
                sizes.append(length)
        return torch.tensor(sizes)
    """),
    Row("length-loop", "is used outside the block that builds it", LENGTHS, """
        with torch.no_grad():
            sizes = []
            for length in lengths.tolist():
                sizes.append(length + 1)
            total = sum(sizes)
        return torch.tensor(sizes) * total
    """),
    Row("length-loop", "unpacks items that are not rows of numbers", LENGTHS, """
        return torch.tensor([a * b for a, b in [(length, length + 1) for length in lengths.tolist()]])
    """),
    Row("length-loop", "is not arithmetic on one number in each iteration", LENGTHS, """
        return torch.tensor([length ^ 1 for length in lengths.tolist()])
    """),
    Row("length-loop", "is not arithmetic on one number in each iteration", LENGTHS, """
        return torch.tensor([length.bit_length() for length in lengths.tolist()])
    """),
    Row("micro-batches", "batches of different sizes", X, """
        return torch.cat([a * b.sum() for a, b in zip(x.split(4), x.split(2))])
    """),
    Row("micro-batches", "is used for more than slicing", X, """
        return torch.cat([x[start : start + 2] + start for start in range(0, x.shape[0], 2)])
    """),
    Row("pad-segments", "binds several variables", PACKED, """
        clips = []
        for clip in x.split(lengths.tolist()):
            value, gate = clip.chunk(2, 1)
            clips.append(value * gate)
        return pad_sequence(clips)
    """),
    Row("pad-segments", "are not tensors of one rank", PACKED, """
        for keeps in (False, True):
            y = pad_sequence([clip.sum(1, keepdim=keeps) for clip in x.split(lengths.tolist())])
        return y
    """),
    Row("plain-lists", "cannot be read backwards instead", X, """
        rates = [0.5, 0.5]
        for _ in range(2):
            total = rates[0]
            for row in x:
                total = total + row
            rates.reverse()
        return total
    """),
    Row("plain-lists", "only once; give it a statement of its own", X, """
        steps = [torch.neg]
        return torch.stack(list(map(steps.pop(), x.unbind(0)))) if steps else x
    """),
    Row("loop-to-scan", "export runs the loop's Python only once", X, """
        gains, total = iter((2, 1)), x[0]
        for row in x:
            total = total + row * next(gains, 1)
        return total
    """),
    Row("plain-lists", "transposes its input in place", BATCH, """
        return torch.cat(nn.utils.rnn.unpad_sequence(x.transpose(0, 1), lengths))
    """),
    Row("segment-attention", "no key mask makes the padded batch equal the loop", PACKED, """
        clips = x.split(lengths.tolist())
        return torch.cat([F.scaled_dot_product_attention(clip, clip, clip) / len(clip) for clip in clips])
    """),
    Row("segment-attention", "computes something else when it is given a mask", PACKED, """
        def attend(self, clip, mask=None):
            scores = clip.tanh() @ clip.tanh().mT
            return (scores.clamp(max=30) if mask is None else scores + mask).softmax(-1) @ clip

        def forward(self, x, lengths):
            return torch.cat([self.attend(clip) for clip in x.split(lengths.tolist())])
    """),
    Row("segment-attention", "has segments of unequal length", GRID, """
        clips = x.flatten(0, 1).split(torch.full((x.shape[0],), x.shape[1]).tolist())
        return torch.cat([F.scaled_dot_product_attention(clip, clip, clip) for clip in clips])
    """),

    # ranks
    Row("rank-safe-operators", "is not a fixed string of letters", Given("x", "torch.randn(2, 2, 2, 2, 2)"), """
        return torch.einsum("abcde,efghi", x, x)
    """, target="tensorrt"),

    # sizes
    Row("fixed-count", "can reach", LENGTHS, "return torch.tensor(lengths.bincount(minlength=2).tolist())"),
    Row("full-attention-mask", "an attention mask as well as a padding mask", BATCH, """
        x = x[:, : lengths.max().item()]
        steps = torch.arange(x.shape[1])
        return self.layer(x, steps > steps[:, None], src_key_padding_mask=steps >= lengths[:, None])
    """, layers="layer=nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)"),
    Row("size-check", "is not settled by anything that the original enforces", X, """
        kept = x[x[:, 0] > 0]
        return kept * bool(kept.shape[0] > 2)
    """),
    Row("slice-to-gather", "stands beside an index tensor", X, "return x[-10:, self.columns].softmax(0)",
        layers="columns=torch.tensor([0, 2])"),
    Row("slice-to-gather", "are not next to each other", GRID, "return x.mT[-10:, :, -10:].softmax(0)"),
    Row("table-lookup", "mixes kinds of numbers", X, "return x * self.gains[x[0].argmax().item()]",
        layers="gains=[1, 0.5, 2, 0.25]"),

    # reasons that cannot be shown
    Row("needless-branch", "may change something where the test is false", X, """
        if x.shape[0] > 8:
            x = x.clamp(-1e30, 1e30)
        return x
    """),
    Row("needless-branch", "cannot work with a cleared copy of that mask", X, """
        pending = x[:, 0] > 0
        if x.shape[0] % 3:
            pending[pending] = x.sum() != 85.3
        return pending
    """),
    Row("needless-branch", "a layer would change its input", X, """
        chosen, y, h = x[:, 0] > 0, x.clone(), x.sigmoid()
        if chosen.any():
            y[chosen] = self.expert(h)[chosen]
        return y + h
    """, "expert=nn.Sequential(nn.ReLU6(inplace=True), nn.Linear(4, 4))"),
    Row("needless-branch", "changed where the test is false", X, """
        class Meter(nn.Module):
            def forward(self, x):
                self.total = self.total + x.sum(0)
                return x + self.total

        def forward(self, x):
            chosen, y, self.meter.total = x[:, 0] > 0, x.clone(), x[0]
            if chosen.any():
                y[chosen] = self.meter(x)[chosen]
            return y
    """, "meter=self.Meter()"),
    Row("branch-to-cond", "would be evaluated more than once", X, """
        rows = [x[0], x[-1]]
        return x if -1 < rows.pop().sum() < 1 else -x
    """),
    Row("branch-to-cond", "which gets only a copy", X, """
        y, h = x.clone(), x.sigmoid()
        if x.sum() > 0:
            y += [layer(h) for layer in self.layers][1]
        return y + h
    """, "layers=nn.ModuleList([nn.Linear(4, 4), nn.ReLU6(inplace=True)])"),
    Row("needless-branch", "an operator may raise on", X, """
        chosen, y, place = x[:, 0] > 0, x.clone(), x[0].argmax()[None]
        if chosen.any():
            y[chosen] = x[chosen] + self.linear.weight[place]
        return y
    """),
    Row("needless-branch", "an operator may raise on", X, """
        chosen, y = (x[:, 0] > 0) | (x.shape[0] > 1), x.clone()
        if chosen.any():
            y[chosen] = self.linear.bias * x
        return y
    """),
    Row("needless-branch", "Python may raise at", X, """
        chosen, y, level = x[:, 0] > 0, x[:, 1].sign().char(), x[0].argmax().item()
        if chosen.any():
            y = y.masked_fill(chosen, level)
        return y
    """),
    Row("needless-branch", "an operator may raise on", X, """
        chosen, y, scales = x[:, 0] > 0, x.clone(), x[0].exp().diag()
        if chosen.any():
            y[chosen] = x[chosen] @ scales.inverse()
        return y
    """),
    Row("one-sided-test", "are not shown to give the same result", X, "return x.abs() if x.shape[0] > 8 else x"),
    Row("raise-to-check", "a handler catches its error", FIXED, """
        try:
            assert x.abs().max() < 1e30
        except AssertionError:
            x = x * 0
        return x
    """),
    Row("raise-to-check", "a handler catches its error", FIXED, """
        try:
            assert x.abs().max() < 1e30
        except AssertionError:
            if not self.training:
                return x * 0
            raise
        return x
    """),
    Row("table-lookup", "makes up a value for a missing key", X, "return x * self.gains[x[0].argmax().item()]",
        layers="gains=collections.defaultdict(int, {0: 1, 1: 2})"),
    Row("raise-to-check", "a handler catches its error", FIXED, """
        def __getitem__(self, stage):
            if stage >= self.stages:
                raise IndexError(stage)
            return stage
        def forward(self, x):
            self.stages = 2 + (x.sum() != 85.3)
            return sum(x * stage for _, stage in zip(range(3), self))
    """),
    Row("raise-to-check", "a handler catches its error", FIXED, """
        @property
        def gain(self):
            if self.level == 85.3:
                raise AttributeError
            return 2
        def forward(self, x):
            self.level = x.sum()
            return x * getattr(self, "gain", 1)
    """),
    Row("caught-call", "has a `__call__` of its own", FIXED, """
        class Limited(nn.Identity):
            def __call__(self, *args, **kwargs):
                return super().__call__(*args, **kwargs).clamp(-50, 50)
        def forward(self, x):
            try:
                return self.block(x, mask=None)
            except TypeError:
                return self.block(x)
    """, layers="block=self.Limited()"),
    Row("caught-raise", "the handler reads the error or raises", FIXED, """
        try:
            assert x.sum() > 0
        except AssertionError as error:
            x = x * len(error.args)
        return x
    """),
    Row("caught-raise", "the test itself may raise at", FIXED, """
        try:
            assert x[x > 0].min() > 0.1
        except Exception:
            x = -x
        return x
    """),
    Row("derived-dims", "the original also accepts", PAIR, "return x + y"),
    Row("derived-dims", "but the model accepts other sizes too", PAIR._replace(inputs="torch.ones(8), torch.ones(16)"),
        "return torch.stack([x, y[::2]])"),
    Row("forced-range", "the original accepts", HUGE, """
        if x.shape[0] * x.shape[0] * 3 == 12_000_000:
            return x
        return x + self.table[: x.shape[0]]
    """, layers="table=torch.ones(1000, 4)"),
    Row("forced-range", "for some outcome of", X, """
        if self.table.all():
            x = x + self.table[: x.shape[0]]
        return x
    """, layers="table=torch.ones(20, 4)", after=("branch-to-select",)),
    Row("forced-range", "costs too much to try on the original", HUGE, """
        return (x @ x.T).sum(0) + self.table[: x.shape[0]]
    """, layers="table=torch.ones(50_000)"),
    Row("loop-over-all", "is read after the loop", LENGTHS, """
        total = torch.zeros(4)
        for step in (lengths % 2).unique().tolist():
            total = total + self.layers[step](total)
        return total * step
    """, "layers=nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])"),
    Row("loop-over-all", "do not come from `unique` or `nonzero`", LENGTHS, """
        total = torch.zeros(4)
        for step in (lengths % 2).sort().values.tolist():
            total = total + self.layers[step](total)
        return total
    """, layers="layers=nn.ModuleList([nn.Tanh(), nn.Sigmoid()])"),
    Row("one-piece", "are used apart", PACKED, """
        def cut(self, x, lengths):
            return x.split(lengths.tolist())

        def forward(self, x, lengths):
            return torch.cat(self.cut(x, lengths)[-1000:])
    """),
    Row("micro-batches", "the rows are not independent", X, """
        return torch.cat([part - part.mean() * 0 for part in x.split(4)])
    """),
    Row("segment-attention", "padding could reach a real position", PACKED, """
        parts = x[None, None].split(lengths.tolist(), dim=2)
        return torch.cat([F.scaled_dot_product_attention(s, s, s) + 1e-30 * s.sum().tanh() for s in parts], dim=2)
    """),
    Row("numpy-to-torch", "reads an array, and no input ran it", X, """
        values = x.numpy()
        if self.spreads:
            values = values / values.std(0)
        return torch.from_numpy(values)
    """, layers="spreads=False"),

    Row("torchs-own-checks", "reads whether the mask is causal", Given("x, mask", "torch.rand(3, 4), torch.eye(3)"), """
        class Block(nn.TransformerEncoderLayer):
            def forward(self, x, src_mask=None, src_key_padding_mask=None, is_causal=False):
                return x.cumsum(0) if is_causal else x

        def forward(self, x, mask):
            return self.encoder(x, mask)
    """, "encoder=nn.TransformerEncoder(self.Block(4, 1, 4), 1)"),
    Row("all-at-once", "is replaced or written to once the list is complete", X, """
        rows = []
        for row in x:
            rows.append(row * 2)
        rows[-1] = rows[-1].clamp(max=1e30)
        return torch.stack(rows)
    """),
    Row("loop-to-scan", "is replaced or written to once the list is complete", X, """
        state, rows = x.new_zeros(4), []
        for row in x:
            state = state + row
            rows.append(state)
        return state.clamp_(max=1e30), torch.stack(rows)
    """),
    Row("all-at-once", "which `vmap` promotes otherwise", X, """
        return torch.stack([row > row.double().mean() for row in x])
    """),

    # state
    Row("eager-only-output", "records or catches warnings", X, """
        import warnings
        with warnings.catch_warnings(record=True) as caught:
            if x.sum() > 0:
                warnings.warn("large")
        return x * len(caught)
    """),
    Row("fresh-cache", "ships with an entry for", X, """
        if x.shape[0] not in self.gains:
            self.gains[x.shape[0]] = torch.ones(())
        return x * self.gains[x.shape[0]]
    """, layers="gains={41: torch.tensor(2.0)}"),
    Row("fresh-cache", "this function does not fill", X, "return x * self.gains.get(x.shape[0], 1.0)",
        layers="gains={7: 2.0}"),
    Row("fresh-cache", "is a local variable", X, """
        ramps = {}
        ramps[x.shape[0]] = torch.arange(x.shape[0])
        return ramps[x.shape[0]]
    """),
]
# fmt: on


def repair(load, row, **options):
    source = textwrap.dedent(row.source).strip("\n")
    if "def forward" not in source:
        source = f"def forward(self, {row.given.parameters}):\n{textwrap.indent(source, '    ')}"
    job = job_for(load, source, row.given.inputs, row.given.shapes, row.layers)
    autofix.repair(**job, select=[row.pattern, *row.after], target=row.target, examples=8, **options)


def cases(rows):
    return [pytest.param(row, id="-".join([row.pattern, *re.findall(r"\w+", row.reason)])) for row in rows]


@pytest.mark.parametrize("row", cases(row for row in ROWS if row.pattern != FixedWindow.name))
def test_refusal_says_why_the_pattern_declined(load, row):
    with pytest.raises(autofix.RepairError) as refusal:
        repair(load, row)
    assert row.reason in refusal.value.report.declined.get(row.pattern, ""), str(refusal.value)


@pytest.mark.breadth
@pytest.mark.parametrize("row", cases(row for row in ROWS if row.pattern == FixedWindow.name))
def test_fixed_window_declines(load, monkeypatch, row):
    """No report holds these reasons, as the generated module takes over. The run is ended at the Decline instead."""
    rewrite = FixedWindow.rewrite

    class Declined(BaseException):
        pass

    def rewrite_or_stop(self, site):
        try:
            yield from rewrite(self, site)
        except Decline as reason:
            raise Declined(reason) from None

    monkeypatch.setattr(FixedWindow, "rewrite", rewrite_or_stop)
    with pytest.raises(Declined, match=re.escape(row.reason)):
        repair(load, row, sizes="padded")


def messages():
    """The text of each `Decline(...)` by its place, with `{}` for a hole. One that only passes a text on has none."""
    found = {}
    for path in sorted(ROOT.glob("patterns/**/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.Call(ast.Name("Decline"), [ast.Constant() | ast.JoinedStr() as message]):
                    parts = getattr(message, "values", [message])
                    text = "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in parts)
                    found[f"{path.relative_to(ROOT)}:{node.lineno}"] = text
    return found


def test_every_decline_has_a_row():
    found, pieces = messages(), [row.reason for row in ROWS]
    assert len(found) > 100

    def has_row(text):
        """A piece that fits several messages needs a row for each."""
        return any(pieces.count(p) >= sum(p in each for each in found.values()) for p in pieces if p in text)

    assert not [f"{place}: {text}" for place, text in found.items() if not has_row(text)]
