# Each target sets up .venv with what it needs.
PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

.PHONY: bench demo docs test test-all lint

demo: .venv/demo
	$(BIN)/python examples/maxout_digits.py

# `.venv/bin/mkdocs serve` then shows it, with search.
docs: .venv/docs
	$(BIN)/python -m mkdocs build --strict

test: .venv/test
	$(BIN)/python -m pytest -n auto -m "not slow"

test-all: .venv/test
	$(BIN)/python -m pytest -n auto

# For example: make bench JOBS="convnet --width 0.6"
bench: .venv/bench
	$(BIN)/python benchmarks/compare.py $(JOBS)

# mypy does not follow setup.cfg's mapping of folders to packages, so it reads an installed copy.
lint: .venv/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build
	$(BIN)/python -m pip install --quiet --no-deps --target build/installed .
	cd build/installed && ../../$(BIN)/mypy --config-file ../../pyproject.toml -p lamella

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/bench .venv/demo .venv/docs .venv/test .venv/lint: .venv/%: setup.cfg .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
