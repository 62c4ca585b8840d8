# Every target sets up what it needs in .venv. PYTHON must be 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# pip does this for a wheel, but not for an editable install. Without it, PYTHONDONTWRITEBYTECODE slows every import.
BYTECODE := $(BIN)/python -m compileall -q src
FASTEMBED := .venv/fastembed
OPTIMUM := .venv/optimum
DETECTORS := .venv/detectors
DIGITS := examples/digits

.PHONY: example test test-windows test-python314 sweep fuzz fuzz-files fastembed optimum detectors lint docs bench clean

example: .venv/installed
	$(BIN)/lanewise run $(DIGITS)/digits.tflite $(DIGITS)/digit.png --labels $(DIGITS)/labels.txt

test: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 $(ARGS)

test-windows: .venv/installed
	tests/platforms/run windows $(ARGS)

test-python314: .venv/installed
	tests/platforms/run 3.14 $(ARGS)
	tests/platforms/run 3.14t $(ARGS)

sweep: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 -m sweep $(ARGS)

fastembed: .venv/installed-dev $(FASTEMBED)/installed
	FASTEMBED_PYTHON=$(FASTEMBED)/bin/python $(BIN)/python -m pytest tests/compat/test_install.py -k fastembed

optimum: .venv/installed-dev $(OPTIMUM)/installed
	OPTIMUM_PYTHON=$(OPTIMUM)/bin/python $(BIN)/python -m pytest tests/compat/test_install.py -k optimum

detectors: .venv/installed-dev $(DETECTORS)/installed
	DETECTORS_PYTHON=$(DETECTORS)/bin/python $(BIN)/python -m pytest tests/compat/test_detectors.py -m ""

fuzz-files: .venv/installed-dev .venv/tried-atheris
	$(BIN)/python -m tests.formats.damage $(ARGS)

fuzz: .venv/installed-dev
	$(BIN)/python -m tests.random_graphs $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/python -m docs.support
	$(BIN)/python -m docs.converters
	$(BIN)/python -m benchmarks.chart

bench: .venv/installed-dev .venv/tried-openvino
	$(BIN)/python -m benchmarks.models $(ARGS)
	$(BIN)/python -m benchmarks.startup
	$(BIN)/python -m benchmarks.operators
	$(BIN)/python -m benchmarks.loops
	$(BIN)/python -m benchmarks.dense
	$(BIN)/python -m benchmarks.eager

clean:
	rm -rf .venv build dist .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Lanewise needs Python 3.11 or later; set PYTHON")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(PIP) --editable .
	@$(BYTECODE)
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(PIP) --editable '.[dev]'
	@$(BYTECODE)
	@touch $@ .venv/installed

# fastembed needs an older tokenizers than the dev extra has, and must run without the real onnxruntime.
$(FASTEMBED)/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m venv $(FASTEMBED)
	$(FASTEMBED)/bin/python -m pip install --quiet --disable-pip-version-check --editable . 'fastembed>=0.10'
	$(FASTEMBED)/bin/python -m pip uninstall --quiet --yes onnxruntime
	@touch $@

# Optimum needs transformers 4, which sentence-transformers 6 refuses.
$(OPTIMUM)/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m venv $(OPTIMUM)
	$(OPTIMUM)/bin/python -m pip install --quiet --disable-pip-version-check --editable . optimum-onnx 'sentence-transformers<6'
	@touch $@

$(DETECTORS)/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m venv $(DETECTORS)
	$(DETECTORS)/bin/python -m pip install --quiet --disable-pip-version-check --editable . torchvision ultralytics onnx onnxruntime
	@touch $@

# --no-deps leaves out OpenVINO's telemetry package.
.venv/tried-openvino: | .venv/installed-dev
	$(PIP) --no-deps openvino || echo "The benchmark will run without OpenVINO."
	@touch $@

.venv/tried-atheris: | .venv/installed-dev
	$(PIP) --editable '.[fuzz]' || echo "Files will be fuzzed without atheris."
	@touch $@
