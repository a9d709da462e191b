"""A model is blamed for catching one of export's errors only where it can catch one."""

import pytest
from support import job_for

import autofix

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
