"""What several test files share."""

import importlib.util
import sys
import textwrap
from pathlib import Path

import torch

import autofix

ROOT = Path(__file__).parents[1]
HEADER = """\
import collections
import functools
import itertools
import logging
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence, pad_sequence

n, m, k = (torch.export.Dim(name, min=1, max=64) for name in "nmk")
"""


def model_source(methods, layers="linear=nn.Linear(4, 4)"):
    body = textwrap.indent(textwrap.dedent(methods).strip("\n"), "    ")
    return f"""{HEADER}

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        for name, layer in dict({layers}).items():
            setattr(self, name, layer)

{body}
"""


def job_for(load, methods, inputs, shapes="None", layers="linear=nn.Linear(4, 4)"):
    module = load(model_source(methods, layers))
    args = eval(f"({inputs},)", vars(module))
    return {"mod": module.Model().eval(), "args": args, "dynamic_shapes": eval(shapes, vars(module))}


def corpus_case(name):
    path = next((ROOT / "corpus").glob(f"*/{name}.py"))
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def exported(fixed, job):
    """The program as a user would get it: from an export of their own."""
    shapes = autofix.report(fixed).dynamic_shapes
    program = torch.export.export(fixed, job["args"], job.get("kwargs"), dynamic_shapes=shapes)
    return program.run_decompositions().module()


def patterns_of(report):
    return [fix.pattern for fix in report.fixes]
