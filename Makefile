PYTHON ?= python3
# The version that the tests and benchmarks ran on. The package accepts 2.11 and newer.
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test gpu install reference

demo: install
	$(BIN)/trimtab run demo

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy & typed=$$!; \
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal; tested=$$?; \
	wait $$typed && exit $$tested

# It installs nothing and needs no network: it uses the packages that $(PYTHON) has.
gpu:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('There is no CUDA GPU here.')"
	TRIMTAB_TEST_GPU=1 $(PYTHON) -m pytest tests/test_quant tests/test_lmbase/test_scorer.py \
		tests/test_trimtab/test_gpu.py; tested=$$?; \
	PYTHONPATH=".:$$PYTHONPATH" $(PYTHON) benchmarks/gpu_speed.py && exit $$tested

install: .venv/installed

reference: install
	$(BIN)/python -m trimtab.reference docs
	$(BIN)/python -m tests.released.surface

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile "$(TORCH)" --editable ".[dev]"
	@# pip would compile on one core. A few of the libraries' files are for other versions of Python.
	$(BIN)/python -m compileall -qq -j 0 .venv/lib || true
	touch $@
