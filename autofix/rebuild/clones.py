"""Private clones of the functions that a patch edits, and of the callers that lead to them."""

from __future__ import annotations

import ast
import copy
import functools
import hashlib
import linecache
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, TypeGuard

import torch

from autofix.rebuild.modules import stand_in, with_clones
from autofix.source.files import Function, FunctionId
from autofix.source.locate import function_of
from autofix.source.patchset import PatchSet
from autofix.torch_private import is_fx_wrapper

REDIRECT = "_autofix_redirect"
PROBE = "_autofix_probe"


@dataclass(frozen=True)
class Instrumentation:
    """Rewrites the clones of `functions` so that they call `probe` under the name PROBE."""

    functions: frozenset[FunctionId] = frozenset()
    rewrite: Callable[[FunctionId, Function], None] = lambda key, function: None
    probe: Callable[..., Any] = print


@dataclass
class Clones:
    patches: PatchSet
    routes: Mapping[FunctionId, set[str]]
    instrumentation: Instrumentation = field(default_factory=Instrumentation)

    def __post_init__(self) -> None:
        self._clones: dict[Any, Any] = {}
        self._code: dict[CodeType, CodeType] = {}
        self._scopes: dict[str, dict[str, Any]] = {}
        self.subclasses: dict[type, type] = {}
        self._names = {key.qualname.rpartition(".")[2] for key in self.routes} - {"forward", "__call__"}
        clones, clone, subclasses = self._clones, self.clone, self.subclasses

        # Dynamo traces this inside torch.cond, where it can look a clone up but not make one.
        def redirect(callee: Any) -> Any:
            if isinstance(callee, MethodType) and _is_autograd_function(owner := callee.__self__):
                is_traced = torch.compiler.is_dynamo_compiling()  # `apply` finds `forward` through its class
                return getattr(subclasses.get(owner, owner) if is_traced else with_clones(owner, self), callee.__name__)
            if isinstance(callee, MethodType):
                return functools.partial(redirect(callee.__func__), callee.__self__)
            if isinstance(callee, functools.partial):
                return functools.partial(redirect(callee.func), *callee.args, **callee.keywords)
            if isinstance(callee, FunctionType):
                if not torch.compiler.is_dynamo_compiling() and is_fx_wrapper(callee):
                    return redirect(callee.__wrapped__)  # type: ignore[attr-defined]
                return clones.get(callee, callee) if torch.compiler.is_dynamo_compiling() else clone(callee)
            if isinstance(callee, torch.nn.Module):
                return callee if torch.compiler.is_dynamo_compiling() else stand_in(callee, self)
            if isinstance(type(callee).__call__, FunctionType):
                return functools.partial(redirect(type(callee).__call__), callee)
            if isinstance(callee, type) and isinstance(own := callee.__init__, FunctionType):  # type: ignore[misc]
                return callee if (cloned := redirect(own)) is own else functools.partial(_construct, callee, cloned)
            return callee

        self._redirect = redirect

    def __deepcopy__(self, memo: dict[int, Any]) -> Clones:
        return self

    def clone(self, function: Any) -> Any:
        """The function's clone, with its live globals and closure cells; itself if no patch lies behind it."""
        if not isinstance(function, FunctionType):
            return function
        if function in self._clones:
            return self._clones[function]
        original = function.__code__
        key = function_of(original)
        if key is None or key not in self.routes or original.co_name.startswith("<") or self._is_own(original):
            return function
        scope = self._scope(key.path)
        if original not in self._code:
            self._code[original] = self._compile(key, [*original.co_freevars, *scope])
        code = self._code[original]
        cells = dict(zip(original.co_freevars, function.__closure__ or ()))
        closure = tuple(cells[name] if name in cells else CellType(scope[name]) for name in code.co_freevars)
        clone = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
        for name in ("__module__", "__qualname__", "__doc__", "__annotations__", "__kwdefaults__"):
            setattr(clone, name, getattr(function, name))
        clone.__dict__.update(function.__dict__)
        self._clones[function] = clone
        self._clone_named_callees(function)
        return clone

    def originals(self) -> list[FunctionType]:
        """Return the live functions that have been cloned so far."""
        return list(self._clones)

    def _clone_named_callees(self, function: FunctionType) -> None:
        for name in self._names.intersection(_global_names(function.__code__)):
            self.clone(function.__globals__.get(name))

    def _is_own(self, code: CodeType) -> bool:
        """Functions nested in a clone are compiled with it."""
        return any(_holds(own, code) for own in self._code.values())

    def _scope(self, path: str) -> dict[str, Any]:
        """What the written file would add to its globals. A clone gets these as closure cells."""
        if path not in self._scopes:
            patch = self.patches.patch(path)
            self._scopes[path] = {
                REDIRECT: self._redirect,
                PROBE: self.instrumentation.probe,
                **({"torch": torch} if patch.needs_torch else {}),
                **load_helpers("\n\n".join(patch.helpers.values())),
            }
        return self._scopes[path]

    def _compile(self, key: FunctionId, free_names: list[str]) -> CodeType:
        source = self.patches.source(key.path)
        function = copy.deepcopy(source.functions[key])
        inside = [
            other
            for other in self.routes
            if other == key or (other.path == key.path and other.qualname.startswith(key.qualname + "."))
        ]
        callees = set().union(*(self.routes[other] for other in inside))
        leads_on = [node for node in ast.walk(function) if isinstance(node, ast.Call) and self._leads_on(node, callees)]
        self.instrumentation.rewrite(key, function)
        for call in leads_on:
            call.func = ast.copy_location(ast.Call(ast.Name(REDIRECT, ast.Load()), [call.func], []), call.func)
        function.decorator_list = []

        # The class keeps name mangling and `super()`; the outer function turns the free names into cells.
        parents = key.qualname.split(".")[:-1]
        classes = [name for name, after in zip(parents, [*parents[1:], ""]) if "<locals>" not in (name, after)]
        parameters = ", ".join(dict.fromkeys(free_names))
        header = f"def scope({parameters}):\n class {classes[-1] if classes else '_'}: pass"
        module: Any = ast.parse(header)
        module.body[0].body[0].body = [function]
        if classes and classes[-1] not in free_names:
            module.body[0].body.insert(0, ast.Global([classes[-1]]))
        filename = source.register() if key.path in self.patches.files else key.path
        code = compile(ast.fix_missing_locations(module), filename, "exec", dont_inherit=True)
        for name in ("scope", classes[-1] if classes else "_", function.name):
            code = next(inner for inner in code.co_consts if isinstance(inner, CodeType) and inner.co_name == name)
        return code.replace(co_qualname=key.qualname)

    def _leads_on(self, call: ast.Call, callees: set[str]) -> bool:
        # By name too, for a call in a branch that no observed run took.
        return ast.unparse(call.func) in callees or (isinstance(call.func, ast.Name) and call.func.id in self._names)


def _construct(cls: Any, initialise: Callable[..., None], /, *args: Any, **kwargs: Any) -> Any:
    """Do what calling a class does, with a clone for its `__init__`."""
    instance = object.__new__(cls) if cls.__new__ is object.__new__ else cls.__new__(cls, *args, **kwargs)
    if isinstance(instance, cls):
        (initialise if type(instance) is cls else type(instance).__init__)(instance, *args, **kwargs)
    return instance


def _is_autograd_function(owner: object) -> TypeGuard[type]:
    return isinstance(owner, type) and issubclass(owner, torch.autograd.Function)


def _holds(outer: CodeType, code: CodeType) -> bool:
    return outer is code or any(_holds(inner, code) for inner in outer.co_consts if isinstance(inner, CodeType))


def _global_names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_global_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


@functools.lru_cache(maxsize=64)
def load_helpers(code: str) -> dict[str, Any]:
    filename = f"<autofix helpers {hashlib.sha256(code.encode()).hexdigest()[:8]}>"
    linecache.cache[filename] = (len(code), None, code.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"torch": torch}
    exec(compile(code, filename, "exec", dont_inherit=True), namespace)
    return {name: value for name, value in namespace.items() if isinstance(value, FunctionType)}
