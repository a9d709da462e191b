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
    "under another name": "stamp() // 10**15",
}


def verdict_of(load, body):
    model = load(model_source(f"def forward(self, x):\n    {body}") + IMPORTS).Model().eval()
    return autofix.report(autofix.repair(model, (torch.ones(5, 4),), examples=12)).verdict


@pytest.mark.parametrize("reading", READINGS.values(), ids=READINGS)
def test_result_that_depends_on_the_time_is_refused(load, reading):
    with pytest.raises(autofix.RepairError, match="depends on the clock"):
        verdict_of(load, f"return x + {reading}")


def test_timing_that_is_only_logged_is_no_obstacle(load):
    body = "start = time.perf_counter()\n    y = x * 2\n    logging.debug(time.perf_counter() - start)\n    return y"
    assert verdict_of(load, body) == "unchanged"
