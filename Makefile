PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-triton test-gpu examples fuzz bench bench-gpu lint docs

demo: $(VENV)/.installed
	$(BIN)/foothill demo

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest $(ARGS)

test-triton: $(VENV)/.installed-test $(VENV)/.installed-triton
	$(BIN)/python tests/under_triton.py -q tests/graph/test_random_graphs.py $(ARGS)
	$(BIN)/python tests/under_triton.py --mock-gpu -q tests/gpu $(MOCK_ARGS)

# These two install nothing: they use the torch and the Triton that PYTHON already has.
test-gpu:
	$(PYTHON) tests/on_gpu.py $(ARGS)

bench-gpu:
	PYTHONPATH=src $(PYTHON) -m benchmarks._gpu $(ARGS)

# diffusion.py is left out, since it downloads its model.
examples: $(VENV)/.installed-examples
	$(BIN)/python examples/diffusion_transformer.py --steps 4
	$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/data_parallel.py --fsdp
	$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/sequence_parallel.py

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
