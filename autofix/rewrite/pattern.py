"""The interface of a pattern."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from autofix.diagnose.obstacle import Kind, Obstacle
from autofix.torch_private.causes import Cause

if TYPE_CHECKING:
    from autofix.rewrite.edit import Edit
    from autofix.rewrite.site import Site

__all__ = ["EXPORTING", "LAST_RESORT", "Cause", "Decline", "Example", "Kind", "Pattern"]


class Decline(Exception):
    """The code is of this pattern's kind, but the rewrite would not hold. The message says why."""


@dataclass(frozen=True)
class Example:
    """A small model. `autofix explain` shows a pattern's first one, and the catalog's tests run them all."""

    forward: str
    """The source of `forward` and of any other methods."""
    inputs: str
    shapes: str = "None"
    """`dynamic_shapes`, in which `n`, `m` and `k` are dimensions from 1 to 64."""
    layers: str = "linear=nn.Linear(4, 4)"
    target: str = "export"
    matches: bool = True
    """False for a near-miss, which this pattern must not be the one to repair."""
    sizes: str = "exact"


class Pattern:
    """Subclass this, one to a file. The docstring explains the pattern and says when it is safe."""

    name: ClassVar[str]
    rank: ClassVar[int]
    """Lower ranks are tried first. From LAST_RESORT on, only after every frame of the stack has had its turn."""
    kinds: ClassVar[tuple[Kind, ...]] = (Kind.DATA, Kind.GUARD, Kind.TRACE, Kind.MISMATCH)
    causes: ClassVar[tuple[Cause, ...]] = tuple(Cause)
    """The pattern is asked only about a blocker that has one of its `kinds` and one of these causes."""
    emits: ClassVar[tuple[str, ...]] = ()
    """`LOOP` or `COND` of `autofix.rewrite.toolkit`, which steer the choice for a back end."""
    slower_than: ClassVar[tuple[str, ...]] = ()
    """The patterns whose result would be faster. The report says why they declined."""
    works_at_source: ClassVar[bool] = False
    works_on_stack: ClassVar[bool] = True
    """Whether its sites are the obstacle's `sources`, which come first, and the frames of the stack."""
    examples: ClassVar[tuple[Example, ...]]
    after: ClassVar[str]
    """What the first example becomes."""

    def answers(self, obstacle: Obstacle) -> bool:
        return obstacle.kind in self.kinds and obstacle.cause in self.causes

    def rewrite(self, site: Site) -> Iterator[Edit]:
        """Yield edits, best first; yield none if the code is of another kind. Never change the site."""
        raise NotImplementedError

    @property
    def explanation(self) -> str:
        return inspect.cleandoc(type(self).__doc__ or "")

    @property
    def summary(self) -> str:
        return " ".join(self.explanation.partition("\n\n")[0].split())


LAST_RESORT = 900
EXPORTING = "torch.compiler.is_exporting()"
