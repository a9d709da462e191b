"""Random numbers from outside torch, which export turns into constants, and seeds, which it drops."""

import random

import numpy
import pytest
import torch
from support import exported, job_for, model_source

import autofix

IMPORTS = "import random\nimport numpy\nfrom random import uniform\nshared = numpy.random.default_rng(0)\n"
RARE = {
    "low": "random.random() < 1e-7",
    "high, under another name": "uniform(0, 1) > 1 - 1e-7",
    "integer": "random.randrange(10**7) == 0",
    "numpy": "numpy.random.rand() < 1e-7",
    "generator of its own": "self.own.random() > 1 - 1e-7",
    "one number inside the range": "random.randint(0, 10**7) == 7",
    "a window inside the range": "0.4 < numpy.random.rand() < 0.4000001",
    "a remainder": "random.randrange(10**7) * 7 % 100003 == 11",
    "two draws together": "random.randrange(999) == 31 and random.randrange(999) == 62",
    "a key": "random.randrange(10**7) in {len(x) * 997}",
    "an entry of an array": "(numpy.random.randint(0, 10**7, 3) + 5)[1] == 99",
    "new and unseeded": "numpy.random.default_rng().random() < 1e-7",
    "the system's": "random.SystemRandom().random() < 1e-7",
    "numpy's Generator": "shared.random() < 1e-7",
}


def job_of(load, test):
    code = f"def forward(self, x):\n    if {test}:\n        return x + 1\n    return x * 2"
    module = load(model_source(code, "own=random.Random(0)") + IMPORTS)
    return {"mod": module.Model().eval(), "args": (torch.ones(5, 4),)}


@pytest.mark.parametrize("test", RARE.values(), ids=RARE)
def test_rare_draw_that_changes_the_result_is_refused(load, test):
    with pytest.raises(autofix.RepairError, match="draws a random number"):
        autofix.repair(**job_of(load, test), examples=12)


def test_draw_on_a_branch_that_the_example_does_not_take_is_refused(load):
    code = "def forward(self, x):\n    if not x.any():\n        x = x + (numpy.random.rand() < 1e-7)\n    return x * 2"
    with pytest.raises(autofix.RepairError, match="draws a random number"):
        autofix.repair(load(model_source(code) + IMPORTS).Model().eval(), (torch.ones(5, 4),), examples=12)


UNSETTLED = {
    "a factor": "random.random() * rare",
    "a threshold": "torch.scalar_tensor(random.random() < rare)",
    "a range": "torch.scalar_tensor(uniform(0, rare) > 0.5)",
    "a failed test of its type": "(0.4 < checked(random.random()) < 0.4000001)",
}


@pytest.mark.breadth
@pytest.mark.parametrize("term", UNSETTLED.values(), ids=UNSETTLED)
def test_draw_is_not_settled_by_what_only_the_samples_show(load, term):
    code = f"def forward(self, x):\n    rare = (x.sum().exp() == 1234.5).float().item()\n    return x + {term}"
    checked = "def checked(share):\n    assert isinstance(share, float)\n    return share\n"
    with pytest.raises(autofix.RepairError, match="draws a random number"):
        autofix.repair(load(model_source(code) + IMPORTS + checked).Model().eval(), (torch.ones(5, 4),), examples=12)


def test_program_of_a_model_that_draws_is_refused(load):
    job = job_of(load, RARE["low"])
    report = autofix.verify(job["mod"], torch.export.export(**job), job["args"], examples=12)
    assert report.verdict == "refused" and "draws a random number" in report.blockers[0].message


def test_draw_that_only_training_uses_is_no_obstacle(load):
    job = job_of(load, "random.random() + numpy.random.randn() < 0.1 and self.training")
    assert autofix.report(autofix.repair(**job, examples=12)).verdict == "unchanged"


@pytest.mark.parametrize("test", ["torch.rand(()) < 0.1", "x.sum() > 0 and random.random() < 0.1"])
def test_draw_before_a_test_of_training_is_skipped(load, test):
    job = job_of(load, f"{test} and self.training")
    repaired = autofix.repair(**job, select=["static-first"], examples=12)
    assert exported(repaired, job)(torch.ones(5, 4)).eq(2).all()


def test_draw_that_only_decides_what_is_logged_is_no_obstacle(load):
    code = "def forward(self, x):\n    if random.random() < 0.01:\n        logging.debug(x.mean())\n    return x * 2"
    model = load(model_source(code) + IMPORTS).Model().eval()
    assert autofix.report(autofix.repair(model, (torch.ones(5, 4),), examples=12)).verdict in ("unchanged", "verified")


def test_generators_are_left_as_they_were(load):
    before = random.getstate(), numpy.random.get_state()[1].tolist()
    autofix.repair(**job_of(load, "self.training"), examples=12)
    assert (random.getstate(), numpy.random.get_state()[1].tolist()) == before


SETTLED = [
    "random.randint(0, 5) == 7",
    "random.random() < 0.0",
    "random.random() < 0.1 * self.training",
    "0.0 * random.gauss(0, 1) > 0.5",
    "numpy.random.default_rng(3).random() < 0.5",
    "random.random() < 0 or random.Random(3).random() < 0.5",
    "random.seed(3) or random.random() < 0.5",
]


@pytest.mark.parametrize("test", SETTLED)
def test_draw_that_always_comes_out_the_same_is_no_obstacle(load, test):
    assert autofix.report(autofix.repair(**job_of(load, test), examples=12)).verdict == "unchanged"


SEEDED = {
    "with 0": "torch.manual_seed(0)\n    noise = torch.randn(4)",
    "after the draw": "noise = torch.randn(4)\n    torch.manual_seed(1)",
    "restored": "with torch.random.fork_rng():\n        noise = torch.randn(4)",
    "a generator of its own": "noise = torch.randn(4, generator=torch.Generator().manual_seed(0))",
}


@pytest.mark.parametrize("code", SEEDED.values(), ids=SEEDED)
def test_model_that_seeds_torch_is_not_passed_for_a_program_that_draws_anew(load, code):
    job = job_for(load, f"def forward(self, x):\n    {code}\n    return x + noise", "torch.ones(4)")
    with pytest.raises(autofix.RepairError, match="the program draws other numbers"):
        autofix.repair(**job, examples=8)


@pytest.mark.breadth
def test_recurrent_layer_keeps_its_dropout_in_training_mode(load):
    code = "def forward(self, x):\n    return self.gru(x)[0]"
    job = job_for(load, code, "torch.ones(5, 4)", "({0: n},)", "gru=nn.GRU(4, 16, num_layers=2, dropout=0.5)")
    program = exported(autofix.repair(**job, examples=8).train(), job)
    assert not torch.equal(program(*job["args"]), program(*job["args"]))


def test_seed_that_a_setting_switches_off_is_no_obstacle(load):
    code = "def forward(self, x):\n    if self.training:\n        torch.manual_seed(0)\n    return x + torch.randn(4)"
    assert autofix.report(autofix.repair(**job_for(load, code, "torch.ones(4)"), examples=8)).verdict == "unchanged"
