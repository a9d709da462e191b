"""What several test files share."""

import importlib.util
import os
import runpy
import subprocess
import sys
import textwrap
import weakref
from pathlib import Path

import torch
from click.testing import CliRunner

import autofix
from autofix.cli.main import main
from autofix.search.session import contained

ROOT = Path(__file__).parents[1]
DECOMPOSED = weakref.WeakKeyDictionary()
"""What each program that a repair exported was decomposed to."""
HEADER = """\
import collections
import copy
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
MODEL = """\
import torch
from torch import nn


class Gate(nn.Module):
    def forward(self, x):
        # keep this comment
        if x.sum() > 0:
            x = x * 2  # and this one
        return x
"""
FACTORY = MODEL + '\n\ndef build():\n    return {"mod": Gate(), "args": (torch.ones(3),)}\n'


def command(*arguments):
    """Run the command in this process, on few inputs."""
    quick = ["--examples", "24"] * (arguments[0] in ("fix", "check", "verify"))
    return CliRunner().invoke(main, [arguments[0], *quick, *map(str, arguments[1:])], catch_exceptions=False)


def program(*arguments, **environment):
    """Run the command in a process of its own."""
    line = [sys.executable, "-m", "autofix", *arguments]
    return subprocess.run(line, capture_output=True, text=True, env=os.environ | environment)


def run_script(path):
    with contained():
        runpy.run_path(path, run_name="__main__")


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
    program = torch.export.export(
        fixed, job["args"], job.get("kwargs"), dynamic_shapes=shapes, strict=job.get("strict", False)
    )
    return program.run_decompositions().module()


def verified(fixed):
    """The program that the repair checked. It saves an export where a test only tries one more input."""
    program = autofix.report(fixed).exported_program
    return (DECOMPOSED.get(program) or program.run_decompositions()).module()


def patterns_of(report):
    return [fix.pattern for fix in report.fixes]
