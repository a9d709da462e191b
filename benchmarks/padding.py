"""Times the chunked front end and its two repairs in one run, and how a transformers encoder scales with length."""

import argparse
import statistics
import time

import corpus_cases as corpus
import torch
import torch.nn.functional as F

import autofix

BINS, CHANNELS = 128, 480
CLIPS = [(1, 290), (1, 3000), (8, 3000)]


def seconds(functions, device, repeats):
    """The median time of each. They take turns, so that drift hits all alike."""

    def once(function):
        start = time.perf_counter()
        function()
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    rounds = [list(map(once, functions)) for _ in range(repeats + 1)]
    return list(map(statistics.median, zip(*rounds[1:])))


def in_cuda_graph(function):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph.replay


def front_end(device, repeats, channels):
    """Print a table, and return the times of each row: the original, exact, padded, and the convolutions alone."""
    case = corpus.load(*corpus.case_paths(["chunked_encoder"]))
    model = case.WindowedFrontEnd(channels, windows_per_pass=500).eval().to(device)
    shapes = {1: torch.export.Dim("frames", min=1, max=24000)}, {0: torch.export.Dim("clips", min=1, max=8)}
    example = torch.randn(BINS, 130, device=device), torch.tensor([110, 20], device=device)
    programs = {}
    for sizes in ("exact", "padded"):
        fixed = autofix.repair(model, example, dynamic_shapes=shapes, sizes=sizes, examples=8)
        programs[sizes] = autofix.report(fixed).exported_program.module()
    print("| Clips x frames | Original, ms | Exact | Padded | Convolutions alone |\n" + "|---" * 5 + "|")
    rows = []
    for clips, frames in CLIPS:
        inputs = torch.randn(BINS, clips * frames, device=device), torch.full((clips,), frames, device=device)
        windows = torch.randn(clips * -(-frames // case.WINDOW), 1, BINS, case.WINDOW, device=device)
        runs = [
            lambda inputs=inputs: model(*inputs),
            lambda inputs=inputs: programs["exact"](*inputs),
            lambda inputs=inputs: programs["padded"](*inputs),
            lambda windows=windows: F.gelu(model.third(F.gelu(model.second(F.gelu(model.first(windows)))))),
        ]
        with torch.no_grad():
            runs[2] = in_cuda_graph(runs[2]) if device == "cuda" else runs[2]
            original, *others = seconds(runs, device, repeats)
        print(
            f"| {clips} x {frames} | {original * 1e3:.1f} | "
            + " | ".join(f"{t / original:.2f}x" for t in others)
            + " |",
            flush=True,
        )
        rows.append((original, *others))
    return rows


def allocated(function):
    """Bytes allocated in one call."""
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())


def scaling(repeats):
    job = corpus.load(*corpus.case_paths(["qwen3_omni_audio"])).build()
    print("| Sizes | Time, 30,000 / 3,000 frames | Memory allocated |\n|---|---|---|")
    for sizes in ("exact", "padded"):
        program = autofix.report(autofix.repair(**job, sizes=sizes, examples=20)).exported_program.module()
        measured = []
        for frames in (3000, 30000):
            inputs = {"input_features": torch.randn(8, frames), "feature_lens": torch.tensor([frames])}
            with torch.no_grad():
                run = lambda program=program, inputs=inputs: program(**inputs)  # noqa: E731
                measured.append((seconds([run], "cpu", 5 * repeats)[0], allocated(run)))
        print(f"| {sizes} | " + " | ".join(f"{long / short:.1f}x" for short, long in zip(*measured)) + " |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["front-end", "scaling"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--channels", type=int, default=CHANNELS)
    options = parser.parse_args()
    if options.part == "front-end":
        front_end(options.device, options.repeats, options.channels)
    else:
        scaling(options.repeats)


if __name__ == "__main__":
    main()
