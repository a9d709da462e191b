"""A dispatch mode that also meets the operators inside `cond`, `while_loop` and `scan`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from autofix.torch_private import TorchDispatchMode


class NestedMode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def compute(self, operator: Any, args: Any, kwargs: Any) -> Any:
        return operator(*args, **kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if hasattr(func, "overloadpacket"):
            return self.compute(func, args, kwargs or {})
        return func(*[self._within(each) if callable(each) else each for each in args], **(kwargs or {}))

    def _within(self, body: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            with self:
                return body(*args)

        return call
