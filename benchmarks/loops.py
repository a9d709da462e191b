"""Times the repaired programs of corpus/speed, at a usual size and at ten times that.

The baseline is the faster of the original in eager mode and the case's own rewrite, `ByHand`, on the same target.
"""

import argparse
import random
import statistics
import time

import corpus_cases as corpus
import torch

import autofix
from autofix.diagnose.export import quiet


def on_target(program, target):
    if target == "export":
        return program.module()
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    model = torch.onnx.export(program, verbose=False).model_proto
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def run(*tensors):
        feed = {slot.name: tensor.numpy() for slot, tensor in zip(session.get_inputs(), tensors)}
        return torch.from_numpy(session.run(None, feed)[0])

    return run


def median_seconds(functions, inputs, turns=9):
    """Take turns, so that drift hits all alike."""
    times = [[] for _ in functions]
    for _ in range(turns):
        for own, function in zip(times, functions):
            start = time.process_time()
            function(*inputs)
            own.append(time.process_time() - start)
    return [statistics.median(own) for own in times]


def ratios(case, target):
    job = case.build()
    report = autofix.report(autofix.repair(**job, target=target))
    with quiet(), torch.no_grad():
        repaired, baselines = on_target(report.exported_program, target), [job["mod"]]
        if hasattr(case, "ByHand"):
            baselines.append(on_target(torch.export.export(**case.build(case.ByHand)), target))
        for size in case.SIZES:
            inputs = case.sized(size, random.Random(1))[0]
            torch.testing.assert_close(repaired(*inputs), job["mod"](*inputs), rtol=1e-4, atol=1e-4)
            own, *others = median_seconds([repaired, *baselines], inputs)
            yield own / min(others)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=["export", "onnx"], default="export")
    target = parser.parse_args().target
    torch.set_num_threads(1)
    print("| Case | Usual size | Ten times that |\n|---|---|---|")
    for path in corpus.case_paths(["speed"]):
        print(
            f"| `{path.stem}` | {' | '.join(f'{each:.2f}x' for each in ratios(corpus.load(path), target))} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
