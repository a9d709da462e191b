"""A short, seeded run of benchmarks/generality.py."""

import pytest
from generality import corpus, generated, outcome, respelled


@pytest.mark.parametrize(
    "name", ["chunked_encoder", "chunks_python_loop", "ones_mask", "hit_expert_mixer", "settling_depth"]
)
def test_respelled_case_is_still_repaired(name, tmp_path):
    (path,) = corpus.case_paths([name])
    text = respelled(path, 0, tmp_path)
    assert text.partition("def build")[0].split() != path.read_text().partition("def build")[0].split()
    assert outcome(text, tmp_path, examples=40)[0] == "repaired"


@pytest.mark.parametrize("index", range(8))
def test_generated_model_is_repaired_or_refused(index, tmp_path):
    result, detail = outcome(generated(8, seed=1)[index], tmp_path, examples=40)
    assert result in ("repaired", "fine", "refused", "inconclusive"), detail
