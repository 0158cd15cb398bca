PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-triton fuzz bench lint docs

demo: $(VENV)/.installed
	$(BIN)/foothill demo

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest $(ARGS)

test-triton: $(VENV)/.installed-test $(VENV)/.installed-triton
	$(BIN)/python tests/under_triton.py -q tests/graph/test_random_graphs.py $(ARGS)

fuzz: $(VENV)/.installed
	$(BIN)/python -m fuzz $(ARGS)

bench: $(VENV)/.installed-examples
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(VENV)/.installed-lint $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.installed
	$(BIN)/python -m foothill.card.page > docs/rules.md

$(VENV)/.installed: pyproject.toml constraints.txt src/foothill.pth
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --constraint constraints.txt --editable .
	touch $@

# One stamp for each extra of pyproject.toml.
$(VENV)/.installed-%: $(VENV)/.installed
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[$*]'
	touch $@
