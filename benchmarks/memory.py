"""Peak memory of a repair against that of one plain export and run, on a model of 1 GB. Needs Linux or macOS."""

import resource
import subprocess
import sys

import torch
from torch import nn


class Block(nn.Linear):
    is_blocked = False

    def forward(self, x):
        rows = len(x) if self.is_blocked else x.shape[0]
        return x + super().forward(x).tanh() / rows


def measure(mode):
    Block.is_blocked = mode == "repair"
    model, x = nn.Sequential(*(Block(4096, 4096) for _ in range(16))).eval(), torch.randn(8, 4096)
    shapes = ({0: torch.export.Dim("rows", min=1, max=512)},)
    if mode == "repair":
        import autofix

        assert autofix.report(autofix.repair(model, (x,), dynamic_shapes=shapes)).fixes
    else:
        torch.export.export(model, (x,), dynamic_shapes=shapes).module()(x)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(sys.argv[1])
    else:
        plain, repair = (int(subprocess.check_output([sys.executable, __file__, mode])) for mode in ("plain", "repair"))
        print(f"a repair's peak memory is {repair / plain:.2f}x that of one export and run")
