"""Follows a drawn number or a time through a call, to show that no value of it can change the result."""

from __future__ import annotations

import ast
import dis
import math
import operator
import sys
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from types import CodeType
from typing import Any

from autofix.inputs.sample import Sample
from autofix.job import Job
from autofix.observe.probes import calls_named, probed_module
from autofix.running.suite import Suite
from autofix.source.patchset import PatchSet
from autofix.verification.fixed_operands import FixedOperands
from autofix.verification.sequences import Played

MOST_PATHS, MOST_FORCED = 32, 200
"""After so many forced tests in one call they have their real outcomes, so that a loop on the clock ends."""
_ARITHMETIC = "add sub mul truediv floordiv mod pow and or xor lshift rshift"
Bounds = tuple[float, float]
_Test = tuple[CodeType, int]


class Follower:
    """Runs the model with an `Unknown` for what some calls give, once for each way that the tests of it can go."""

    def __init__(
        self, job: Job, suite: Suite, patches: PatchSet, names: Collection[str], replace: Callable[[Any, Any], Any]
    ) -> None:
        """`replace(node, callee)` returns what to call in place of a function with one of the `names`."""
        calls = calls_named(suite, {*names, "int", "float"}, patches)
        self.callees = {key: [call.func for call in found] for key, found in calls.items()}
        self._job, self._replace = job, replace
        self._runner = suite.reference.runner(probed_module(suite, patches, self.callees, self._callee))
        self._outcomes: dict[_Test, bool] | None = None
        self._unknowns = self._tests = 0
        self.has_escaped = False
        """Whether code has taken a plain value, which cannot be followed."""
        self.seeded: list[Any] = []
        """The generators that this call has seeded."""
        self.fixed = FixedOperands(suite, patches)

    def unknown(self, value: Any, bounds: Bounds | None = None) -> Any:
        self._unknowns += 1
        return value if self._outcomes is None else Unknown(value, self, bounds)

    def outcome(self, test: _Test, real: bool) -> bool:
        self._tests += 1
        return real if self._outcomes is None or self._tests > MOST_FORCED else self._outcomes.setdefault(test, False)

    def may_matter_on(self, sample: Sample, drawing: Callable[[], AbstractContextManager[None]] = nullcontext) -> bool:
        """`drawing` makes the runs draw alike."""
        while True:
            with drawing():
                differs = self._differs_on_a_path(sample)
            if differs or not self.fixed.withdraws_trust():
                return differs

    def _differs_on_a_path(self, sample: Sample) -> bool:
        plain, paths = self._played(sample, None), [dict[_Test, bool]()]
        if not self._unknowns:
            return False
        for number, path in enumerate(paths):  # the list grows
            played = self._played(sample, outcomes := dict(path))
            # With no test forced, only the stand-in can have caused an error, as by failing a test of its type.
            is_rejected = played.error and not plain.error and not outcomes
            if number == MOST_PATHS or self.has_escaped or is_rejected or self._differs(played, plain):
                return True
            taken = [*outcomes.items()]
            paths += [dict(taken[:at]) | {taken[at][0]: True} for at in range(len(path), len(taken))]
        return False

    def _played(self, sample: Sample, outcomes: dict[_Test, bool] | None) -> Played:
        """Without `outcomes`, the numbers stay plain. A test that they lack is added, as false."""
        self._outcomes, self._unknowns, self._tests, self.has_escaped, self.seeded = outcomes, 0, 0, False, []
        played, self._outcomes = Played(self._runner, sample), None
        return played

    def _differs(self, played: Played, plain: Played) -> bool:
        if played.error and not isinstance(played.error, TypeError | AttributeError):
            return False  # the model's own, such as a timeout
        return played.holds(Unknown) or played.differs_from(plain, self._job)

    def _callee(self, node: ast.expr, callee: Any) -> Any:
        if callee is int or callee is float:
            return lambda *args, **kwargs: _apply(callee, *args, **kwargs)
        return self._replace(node, callee)


class Unknown:
    """Stands for any value of its type. So does whatever is computed from it."""

    __array_ufunc__ = None  # numpy then leaves arithmetic to the methods here

    def __init__(self, value: Any, follower: Follower, bounds: Bounds | None = None) -> None:
        self._value, self._follower, self._bounds = value, follower, bounds

    def __bool__(self) -> bool:
        caller = sys._getframe(1)
        return self._follower.outcome((caller.f_code, caller.f_lasti), bool(self._value))

    def __float__(self) -> float:
        return float(self._plain())

    def __int__(self) -> int:
        return int(self._plain())

    def __index__(self) -> int:
        return operator.index(self._plain())

    def __hash__(self) -> int:
        return hash(self._plain())

    def __iter__(self) -> Any:
        return iter(self._plain())

    def __format__(self, spec: str) -> str:
        return format(self._value, spec)

    def __repr__(self) -> str:
        return str(self._value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _apply(getattr, self, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _apply(operator.call, self, *args, **kwargs)

    def _plain(self) -> Any:
        caller = sys._getframe(2)
        now = [each.argrepr for each in dis.get_instructions(caller.f_code) if each.offset == caller.f_lasti]
        self._follower.has_escaped |= now != ["%"]  # which converts a number only to format text
        return self._value


def _apply(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    unknown = next((each for each in args if isinstance(each, Unknown)), None)
    result = function(*(each._value if isinstance(each, Unknown) else each for each in args), **kwargs)
    is_zero = function is operator.mul and any(type(each) in (int, float) and each == 0 for each in args)
    if unknown is None or (is_zero and unknown._follower.fixed.trusts(0)):
        return result
    return Unknown(result, unknown._follower)


def _compare(test: Callable[[Any, Any], Any], unknown: Unknown, other: Any) -> Any:
    if other is None or (unknown._bounds and type(other) in (int, float)):
        low, high = unknown._bounds or (0, 0)
        is_inside = other is not None and low <= other <= high and test in (operator.eq, operator.ne)
        is_settled = not is_inside and test(low, other) == test(high, other)
        if is_settled and (other is None or unknown._follower.fixed.trusts(other)):
            return test(low, other)
    return _apply(test, unknown, other)


def _method(function: Callable[..., Any], apply: Callable[..., Any] = _apply, order: int = 1) -> Callable[..., Any]:
    return lambda *operands: apply(function, *operands[::order])


for _name in _ARITHMETIC.split():
    setattr(Unknown, f"__{_name}__", _method(getattr(operator, f"__{_name}__")))
    setattr(Unknown, f"__r{_name}__", _method(getattr(operator, f"__{_name}__"), order=-1))
for _test in (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne):
    setattr(Unknown, f"__{_test.__name__}__", _method(_test, _compare))
for _function in (abs, round, divmod, math.floor, math.ceil, operator.neg, operator.getitem):
    setattr(Unknown, f"__{_function.__name__}__", _method(_function))
