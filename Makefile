# Each target makes the virtual environment that it needs, so a fresh clone needs only Python 3.11 and make.

PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint format clean

demo: .venv/has-llm
	$(BIN)/python examples/search.py

test: .venv/has-dev
	$(BIN)/pytest --numprocesses auto --dist worksteal

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/has-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

clean:
	rm -rf .venv build dist .*_cache

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# The file records that the extra of its name is installed.
.venv/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	touch $@
