PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

DEMO := examples/export_encoder.py
FLOORS := $(subst >,=,$(filter-out torch%,$(shell grep '^dependencies' pyproject.toml | grep -oE '[a-z]+>=[0-9.]+')))

.PHONY: demo test simulated gpu lint corpus oldest newest newest-torch docs

demo: $(VENV)/.light
	@printf '\n== Plain export fails: python $(DEMO)\n'
	@$(BIN)/python $(DEMO) 2>&1 | grep -m 1 -E '^[A-Za-z_.]+(Error|SymNode): ' | cut -c 1-240
	@printf '\n== The repair: autofix fix $(DEMO) -o $(VENV)/demo\n'
	@$(BIN)/autofix fix $(DEMO) -o $(VENV)/demo --force
	@printf '\n== The patched script works: python $(VENV)/demo/$(notdir $(DEMO))\n'
	@$(BIN)/python $(VENV)/demo/$(notdir $(DEMO))
	@printf '\nNext:\n'
	@printf '  %-52s%s\n' '$(BIN)/autofix check your_export_script.py' 'list what blocks your model' \
		'$(BIN)/autofix fix your_export_script.py -o out' 'repair it' \
		'$(BIN)/pip install -e ".[onnx]"' 'for scripts that export to ONNX'

test: $(VENV)/.installed
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not breadth"

# Repairs, and every corpus patch, on a second device that has CUDA's rules and the CPU's kernels.
simulated: $(VENV)/.installed
	$(BIN)/pytest -q -n 2 tests/simulated/test_on_device.py

# Needs a CUDA build of torch, so it uses the Python that you name: make gpu PYTHON=...
gpu:
	$(PYTHON) benchmarks/gpu.py --output gpu-results.md

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

corpus: $(VENV)/.installed
	$(BIN)/pytest -q -n 2 --dist worksteal -m breadth
	$(BIN)/autofix corpus corpus core field traps chunks streams objects rows speed cut_from_a_batch qwen3_omni_audio mamba \
		aligned_conv_vocoder live_track_attention pyramid_point_sampler scalar_index_lookup speed_changed_frames wav2vec2 \
		--skip-refused --strict --jobs 2
	$(BIN)/autofix corpus corpus packed_lstm_tagger streaming_gru_detector --target onnx --jobs 2
	$(BIN)/autofix corpus corpus forces_from_energy gaussian_policy_score kth_score_gate scripted_gate_block --jobs 2
	$(BIN)/pip install -q --upgrade --no-deps --target $(VENV)/wild $(shell grep '^pytorch-crf' corpus/wild/_requirements.txt)
	PYTHONPATH=$(abspath $(VENV))/wild $(BIN)/autofix corpus corpus torchcrf_viterbi --give-draw

# The lowest versions that pyproject.toml allows, apart from torch's.
oldest: $(VENV)/.installed
	$(BIN)/pip install -q --upgrade --no-deps --target $(VENV)/oldest $(FLOORS)
	PYTHONPATH=$(abspath $(VENV))/oldest $(BIN)/pytest -q -n 2 tests/test_inputs.py tests/test_ownership.py tests/test_verifier.py

# The newest torch that pip offers, in an environment of its own.
newest-torch:
	$(PYTHON) -m venv $(VENV)-newest
	$(VENV)-newest/bin/pip install -q --upgrade torch

newest: newest-torch
	$(VENV)-newest/bin/pip install -q -e .
	$(VENV)-newest/bin/autofix corpus corpus core --jobs 2

docs: $(VENV)/.installed
	$(BIN)/python docs/generate.py

$(VENV)/.light: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.installed: $(VENV)/.light
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
