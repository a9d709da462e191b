PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint corpus docs

demo: $(VENV)/.installed
	$(BIN)/autofix fix corpus/core/chunked_encoder.py:build --diff

test: $(VENV)/.installed
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

corpus: $(VENV)/.installed
	$(BIN)/autofix corpus corpus core field traps fine qwen3_omni_audio mixtral_eager_experts mamba dinov2 \
		--skip-refused --jobs 2
	$(BIN)/autofix corpus corpus packed_lstm_tagger streaming_gru_detector --target onnx --jobs 2

docs: $(VENV)/.installed
	$(BIN)/python docs/generate.py

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
