"""A short, seeded run of benchmarks/generality.py."""

import pytest
from generality import corpus, generated, outcome, respelled

pytestmark = pytest.mark.breadth


@pytest.mark.parametrize(
    "name", ["chunked_encoder", "chunks_python_loop", "ones_mask", "hit_expert_mixer", "settling_depth"]
)
def test_respelled_case_is_still_repaired(name, tmp_path):
    (path,) = corpus.case_paths([name])
    text = respelled(path, 0, tmp_path)
    assert text.partition("def build")[0].split() != path.read_text().partition("def build")[0].split()
    assert outcome(text, tmp_path, examples=40)[0] == "repaired"


def test_generated_models_are_mostly_repaired_and_never_wrong(tmp_path):
    results = [outcome(text, tmp_path, examples=40) for text in generated(8, seed=1)]
    assert all(result in ("repaired", "fine", "refused", "inconclusive") for result, _ in results), results
    assert sum(result == "repaired" for result, _ in results) >= 6, results
