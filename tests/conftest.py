import gc
import importlib.util
import itertools
import os
import sys
import textwrap

import pytest
import torch
from support import DECOMPOSED

from autofix.call_stack import with_room
from autofix.diagnose.export import Program
from autofix.torch_private.contexts import listing_operators_once

# A pattern that crashes must fail its test, not pass for one that declined.
os.environ["AUTOFIX_DEBUG"] = "1"
torch.set_num_threads(1)

_numbers = itertools.count()


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device, and torch finds none"))
        item.runtest = with_room(item.runtest)  # speeds up the tests' own exports, as it does a repair's


@pytest.fixture(autouse=True)
def own_records(tmp_path_factory, monkeypatch):
    """Keep the records of written files out of the user's own folder."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))


@pytest.fixture(autouse=True)
def fewer_collections():
    """What imports and torch's caches keep alive would be walked again by every full collection."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def quick_decompositions():
    """Speed up the tests' own exports, as a repair does its."""
    with listing_operators_once():
        yield


@pytest.fixture(autouse=True)
def kept_decompositions(monkeypatch):
    """Spare `verified` the decomposition that the repair has made."""
    create = Program.__init__

    def keeping(program, *args, **kwargs):
        create(program, *args, **kwargs)
        if program.lowered is not program.exported:
            DECOMPOSED[program.exported] = program.lowered

    monkeypatch.setattr(Program, "__init__", keeping)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (path := tmp_path / "my project").mkdir()
    monkeypatch.chdir(path)
    return path


@pytest.fixture
def load(tmp_path):
    """Import source text, or bytes, as a module with a real file."""
    names = []

    def load_source(source, name=None):
        name = name or f"model_{os.getpid()}_{next(_numbers)}"
        path = tmp_path / f"{name}.py"
        path.write_bytes(source if isinstance(source, bytes) else textwrap.dedent(source).encode())
        spec = importlib.util.spec_from_file_location(name, path)
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        names.append(name)
        torch.manual_seed(0)
        spec.loader.exec_module(module)
        return module

    yield load_source
    for name in names:
        sys.modules.pop(name, None)
