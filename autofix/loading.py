"""Gets a job from the user's script or factory function."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import sys
import tokenize
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from autofix.errors import InputError, RepairError, raise_shortage
from autofix.frames import is_installed, is_model_code
from autofix.lending import lending
from autofix.scripts.calls import ExportCall
from autofix.scripts.hooks import Handler, Hooks, Stop
from autofix.source.render import display_path

_EXPORT_KEYS = ("mod", "args", "kwargs", "dynamic_shapes", "strict")
_IGNORED_KEYS = ("preserve_module_call_signature", "prefer_deferred_runtime_asserts_over_guards")


@dataclass
class Loaded:
    arguments: dict[str, Any]
    """Those of `autofix.repair` that the user's code settles; for a script, at its last export call."""
    entry: Path | None
    """The file that was named. None if it is an installed module."""
    root: Path
    """The folder that the user's own imports start from."""
    user_files: list[Path] = field(default_factory=list)
    input_names: Sequence[str] = ()
    """Those that the script gives the inputs of its ONNX file."""

    @property
    def sources(self) -> list[Path]:
        return [*self.user_files, *filter(None, [self.entry])]


class _FirstCall:
    def handle(self, call: ExportCall) -> None:
        """Stop the script."""

    def derive(self, program: Any, change: Callable[[Any], Any]) -> Any:
        return change(program)


def split_reference(reference: str) -> tuple[str, str | None]:
    location, colon, name = reference.rpartition(":")
    is_factory = colon and all(part.isidentifier() for part in name.split(".")) and not os.path.exists(reference)
    return (location, name) if is_factory else (reference, None)


@contextlib.contextmanager
def loaded(
    reference: str, script_args: Sequence[str] = (), module_suffices: bool = False, handler: Handler | None = None
) -> Iterator[Loaded]:
    """Run the user's code, and pass each job that it makes to the handler. Without one, stop a script at its first.

    The user's modules stay importable inside the block, and are forgotten after it.
    """
    location, name = split_reference(reference)
    before, main, folder = set(sys.modules), sys.modules["__main__"], os.getcwd()
    with mock.patch.object(sys, "path", list(sys.path)), mock.patch.object(sys, "argv", [location, *script_args]):
        job = None
        try:
            # The same seed each time, so that two builds of one model start from the same weights.
            torch.manual_seed(0)
            with mock.patch.object(sys, "dont_write_bytecode", True):
                if name:
                    with _users_errors(location):
                        job = _from_factory(location, name, module_suffices)
                else:
                    job = _from_script(location, handler or _FirstCall(), before)
            os.chdir(folder)
            job.user_files = list(_own_modules(job.root, before).values())
            if name and handler:
                given: dict[str, Any] = {"args": (), "kwargs": {}} | {
                    key: value for key, value in job.arguments.items() if value is not None
                }
                handler.handle(ExportCall(given.pop("mod", None), **given))
            yield job
        finally:
            os.chdir(folder)
            sys.modules["__main__"] = main
            for own in _own_modules(job.root, before) if job else ():
                del sys.modules[own]


def _own_modules(root: Path, known: set[str]) -> dict[str, Path]:
    files = {
        name: vars(module).get("__file__")
        for name, module in list(sys.modules.items())
        if name not in known and isinstance(module, ModuleType)
    }
    paths = {name: Path(file) for name, file in files.items() if isinstance(file, str) and file.endswith(".py")}
    return {
        name: path
        for name, path in paths.items()
        if path.is_relative_to(root) and is_model_code(str(path)) and not is_installed(str(path))
    }


@contextlib.contextmanager
def _users_errors(location: str, when: Callable[[], str] = lambda: "before any export") -> Iterator[None]:
    try:
        yield
    except RepairError:
        raise
    except SyntaxError as error:
        place = f"{display_path(error.filename or location)}:{error.lineno}"
        raise InputError(f"{place}: syntax error: {error.msg}\n    {(error.text or '').strip()}") from None
    except SystemExit as error:
        raise InputError(f"{location} exited (status {error.code or 0}) {when()}") from None
    except Exception as error:
        raise_shortage(error)
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_model_code(frame.filename)]
        shown = [
            frame for index, frame in enumerate(frames) if not is_installed(frame.filename) or index == len(frames) - 1
        ]
        places = "".join(f"\n  {display_path(frame.filename)}:{frame.lineno}: {frame.line}" for frame in shown[-3:])
        raise InputError(f"{location} fails {when()}:{places}\n  {type(error).__name__}: {error}") from None


def _existing(location: str) -> Path:
    path = Path(os.path.abspath(location))
    if not path.is_file():
        raise InputError(f"there is no file {location}; give SCRIPT.py, FILE.py:FUNCTION or pkg.mod:FUNCTION")
    return path


def import_module(location: str) -> tuple[ModuleType, Path]:
    """A module by its file or its name, and the folder from which it was imported."""
    if not location.endswith(".py") and os.sep not in location:
        sys.path.insert(0, os.getcwd())
        return importlib.import_module(location), Path.cwd()
    path = _existing(location)
    root, parts = path.parent, [path.stem] if path.stem != "__init__" else []
    while (root / "__init__.py").is_file():
        root, parts = root.parent, [root.name, *parts]
    sys.path.insert(0, str(root))
    if len(parts) > 1 or path.stem == "__init__":
        return importlib.import_module(".".join(parts)), root
    known = sys.modules.get(parts[0])
    if known is not None and getattr(known, "__file__", None) == str(path):
        return known, root
    name = parts[0] if known is None and parts[0].isidentifier() else f"autofix_job_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise InputError(f"{location} is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module, root


def named_object(reference: str) -> Any:
    location, name = split_reference(reference)
    if name is None:
        raise InputError(f"{reference!r} should have the form FILE.py:NAME")
    script = sys.modules["__main__"]
    if os.path.abspath(location) == vars(script).get("__file__"):  # importing it would run it a second time
        return _member(script, location, name)
    with _users_errors(location):
        return _member(import_module(location)[0], location, name)


def _member(module: ModuleType, location: str, name: str) -> Any:
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            raise InputError(f"{location} has no {name!r}")
        found = getattr(found, part)
    return found


def _from_factory(location: str, name: str, module_suffices: bool) -> Loaded:
    module, root = import_module(location)
    factory = _member(module, location, name)
    if not callable(factory) or isinstance(factory, torch.nn.Module):
        raise InputError(f"{location}:{name} must be a function that returns the arguments of torch.export.export")
    built = factory()
    built = {"mod": built} if module_suffices and isinstance(built, torch.nn.Module) else built
    if (
        not isinstance(built, Mapping)
        or "mod" not in built
        or not (module_suffices or {"args", "kwargs"} & built.keys())
    ):
        raise InputError(f'{name}() must return a dict with "mod" and "args", as torch.export.export takes them')
    if unknown := built.keys() - {*_EXPORT_KEYS, *_IGNORED_KEYS}:
        raise InputError(f"{name}() returned {min(unknown)!r}, which torch.export.export does not take")
    entry = Path(module.__file__ or "")
    is_own = entry.is_relative_to(root) and not is_installed(str(entry))
    return Loaded({key: built[key] for key in _EXPORT_KEYS if key in built}, entry if is_own else None, root)


def _from_script(location: str, handler: Handler, known: set[str]) -> Loaded:
    path = _existing(location)
    script = sys.modules["__main__"] = ModuleType("__main__")
    script.__file__ = str(path)
    sys.path.insert(0, str(path.parent))
    with _users_errors(location), tokenize.open(path) as file:
        code = compile(text := file.read(), str(path), "exec", dont_inherit=True)
    with lending() as lend:
        hooks = Hooks(handler, lend, path.parent, lambda: [path, *_own_modules(path.parent, known).values()])

        def when() -> str:
            return f"between its export at {hooks.last.place} and a later one" if hooks.last else "before any export"

        with _users_errors(location, when), hooks.installed(sys._getframe(), _mentions_tensorrt(path, text)):
            try:
                exec(code, vars(script))
            except SystemExit as error:
                if not hooks.has_stopped and (error.code or not hooks.last):
                    raise
            except (Stop, Exception):
                if not hooks.has_stopped:
                    raise
    if hooks.error:
        raise hooks.error
    if hooks.last is None:
        raise InputError(
            f"{location} ran to its end without calling torch.export.export, torch.onnx.export, torch.jit.trace, "
            "torch_tensorrt.compile or a model from torch.compile; "
            f"to name a function that builds the job, write {location}:FUNCTION"
        )
    return Loaded(hooks.last.arguments(), path, path.parent, input_names=hooks.last.input_names)


def _mentions_tensorrt(script: Path, text: str) -> bool:
    """Look in the script and, where Torch-TensorRT is installed, in the modules and packages beside it."""
    if "tensorrt" in text or not importlib.util.find_spec("torch_tensorrt"):
        return "tensorrt" in text
    files = (file for pattern in ("*.py", "*/*.py", "*/*/*.py") for file in script.parent.glob(pattern))
    return any(b"tensorrt" in file.read_bytes() for file in files if file.is_file())
