"""Readings of the clock, which export turns into constants."""

import pytest
import torch
from support import model_source

import autofix

IMPORTS = "import datetime\nimport time\nfrom time import time_ns as stamp\n"
READINGS = {
    "age in float32": "torch.tensor(time.time())",
    "hour": "(datetime.datetime.now().hour < 6)",
    "weekday": "datetime.date.today().weekday()",
    "month": "(time.localtime().tm_mon == 2)",
    "one second in a day": "(int(time.time()) % 86400 == 40000)",
    "a slow call": "(2 if time.perf_counter() - time.perf_counter() < -5 else 1)",
    "under another name": "stamp() // 10**15",
}


def verdict_of(load, body):
    model = load(model_source(f"def forward(self, x):\n    {body}") + IMPORTS).Model().eval()
    return autofix.report(autofix.repair(model, (torch.ones(5, 4),), examples=12)).verdict


@pytest.mark.parametrize("reading", READINGS.values(), ids=READINGS)
def test_result_that_depends_on_the_time_is_refused(load, reading):
    with pytest.raises(autofix.RepairError, match="may depend on the clock"):
        verdict_of(load, f"return x + {reading}")


TIMINGS = [
    "logging.debug(time.perf_counter() - start)",
    "print('%.3f, %d' % (time.perf_counter() - start, start), f'{int(start * 1000)} {round(start, 2):.1f}')",
    "if time.perf_counter() - start > 60: raise TimeoutError",
    "if datetime.datetime.now().minute == 0: logging.debug(datetime.datetime.now().isoformat())",
    "self.seconds = time.perf_counter() - start",
]


@pytest.mark.parametrize("use", TIMINGS)
def test_timing_that_changes_no_result_is_no_obstacle(load, use):
    body = f"start = time.perf_counter()\n    y = x * 2\n    {use}\n    return y"
    assert verdict_of(load, body) in ("unchanged", "verified")


def test_timings_that_the_model_collects_stay_numbers(load):
    code = "def forward(self, x):\n    TIMINGS.append(time.time())\n    Model.last = time.time()\n    return x * 2"
    module = load(model_source(code) + IMPORTS + "TIMINGS = []\n")
    autofix.repair(module.Model().eval(), (torch.ones(5, 4),), examples=12)
    assert {type(each) for each in (*module.TIMINGS, module.Model.last)} == {float}
