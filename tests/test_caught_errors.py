"""A model is blamed for catching one of export's errors only where it can catch one."""

import pytest
import torch
from support import job_for, model_source

import autofix
from autofix.job import Job
from autofix.search.session import run_repair

SOURCE = """
    def forward(self, x):
        try:
            library(x)
        {ending}
            pass
        return x + 1 if x.shape[0] == 1 else x
"""


def library(x):
    """Like torch's own code that tries a condition and does without it, and like that code it has no source."""
    scope = {"x": x}
    exec("try:\n    bool(x.sum() > 0)\nexcept Exception:\n    pass", scope)


@pytest.mark.parametrize(("ending", "is_blamed"), [("except Exception:", True), ("finally:", False)])
def test_only_a_handler_catches(load, ending, is_blamed):
    job = job_for(load, SOURCE.format(ending=ending), "torch.randn(5, 4)", "({0: n},)")
    type(job["mod"]).forward.__globals__["library"] = library
    with pytest.raises(autofix.RepairError) as caught:
        autofix.repair(**job, examples=20, select=["fixed-count"])
    assert ("the model catches the error" in str(caught.value)) == is_blamed


GUARDED = {
    "division": ("try:\n        zoom = 2 / gap\n    except ArithmeticError:\n        pass", "inconclusive"),
    "suppress": ("with suppress(ZeroDivisionError):\n        zoom = 2 / gap", "inconclusive"),
    "helper": ("try:\n        zoom = self.inverse(gap)\n    except Exception:\n        pass", "inconclusive"),
    "finally": ("try:\n        zoom = 2 / gap\n    finally:\n        return x * zoom", "inconclusive"),
    "other error": ("try:\n        zoom = 2 / gap\n    except AttributeError:\n        pass", "unchanged"),
}


@pytest.mark.parametrize(("code", "verdict"), GUARDED.values(), ids=GUARDED)
def test_handler_around_arithmetic_on_a_traced_number(load, code, verdict):
    methods = (
        "def inverse(self, gap):\n    return 1 / gap\n"
        f"def forward(self, x):\n    gap, zoom = x[0].item() - 85.3, 1.0\n    {code}\n    return x * zoom"
    )
    model = load("from contextlib import suppress\n" + model_source(methods)).Model().eval()
    fixed = autofix.repair(model, (torch.ones(3),), examples=12, allow_inconclusive=True)
    assert autofix.report(fixed).verdict == verdict


def test_own_context_manager_that_swallows_an_operators_error_is_inconclusive(load):
    module = load("""
        import contextlib

        import torch

        @contextlib.contextmanager
        def optional():
            try:
                yield
            except IndexError:
                pass

        class Model(torch.nn.Module):
            def forward(self, x):
                with optional():
                    x = x + x[x.argmax()[None]]
                return x
    """)
    with pytest.raises(autofix.RepairError, match="export drops this handler"):
        autofix.repair(module.Model(), (torch.randn(3),), examples=12)


def test_finally_that_returns_ends_exports_error_and_the_models(load):
    source = """
        def forward(self, x):
            try:
                assert x.sum() < 1e30
                x = x + (x - 85.3).square().mul(-1e9).exp()
            finally:
                return x
    """
    with pytest.raises(autofix.RepairError, match="the model catches the error") as caught:
        autofix.repair(**job_for(load, source, "torch.randn(3)", "None"), examples=8, select=["raise-to-check"])
    assert not caught.value.report.fixes


RAISING = {
    "behind a raise of another class": """
        def forward(self, x):
            try:
                if x.sum() != 85.3:
                    if x.dim() != 1:
                        raise ValueError
                else:
                    raise LookupError
            except LookupError:
                return x * 0
            return x
    """,
    "made by a helper": """
        def absent(self):
            return AttributeError()

        @property
        def gain(self):
            if self.level == 85.3:
                raise self.absent()
            return 1

        def forward(self, x):
            self.level = x.sum()
            return x * getattr(self, "gain", 0)
    """,
}


@pytest.mark.breadth
@pytest.mark.parametrize("source", RAISING.values(), ids=RAISING)
def test_caught_error_does_not_become_a_check(load, source):
    job = job_for(load, source, "torch.randn(1)")
    assert job["mod"](torch.tensor([85.3])).item() == 0
    with pytest.raises(autofix.RepairError, match="a handler catches its error") as caught:
        autofix.repair(**job, examples=8, select=["raise-to-check"])
    assert not caught.value.report.fixes


WRAPPER = """
def debugged(forward):
    def wrapper(self, x, debug=False):
        if debug:
            from .tracing import traced
            with traced():
                return forward(self, x)
        return forward(self, x)
    return wrapper
"""


@pytest.mark.breadth
@pytest.mark.parametrize(("ending", "is_caught"), [("finally", False), ("except ValueError", True)])
def test_manager_that_a_library_imports_on_a_line_that_did_not_run_is_read(
    load, tmp_path, monkeypatch, ending, is_caught
):
    name = f"wrappers_{is_caught}"
    (package := tmp_path / "site-packages" / name).mkdir(parents=True)
    (package / "__init__.py").write_text(WRAPPER)
    manager = f"@contextlib.contextmanager\ndef traced():\n    try:\n        yield\n    {ending}:\n        pass\n"
    (package / "tracing.py").write_text(f"import contextlib\n{manager}")
    monkeypatch.syspath_prepend(package.parent)
    source = f"""
        from {name} import debugged

        @debugged
        def forward(self, x):
            if x.isnan().any():
                raise ValueError("NaN")
            return x * 2
    """
    job = job_for(load, source, "torch.randn(3)")
    report = run_repair(Job(job["mod"], job["args"], examples=8, select=["raise-to-check"])).report
    assert ("a handler catches" in report.declined.get("raise-to-check", "")) is is_caught
    assert bool(report.fixes) is not is_caught
