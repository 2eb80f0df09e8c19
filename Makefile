PYTHON ?= python3
BIN := .venv/bin

.PHONY: install test lint demo lock

install: .venv/installed

# torch goes first and alone, so that an index which offers a build for this machine is given the choice.
.venv/installed: pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$$(grep '^torch==' requirements.lock)"
	$(BIN)/pip install --quiet --constraint requirements.lock --editable '.[dev]'
	touch $@

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: install
	rm -rf runs/demo
	$(BIN)/homespun train HuggingFaceTB/SmolLM2-135M-Instruct examples/pirate.jsonl --out runs/demo \
		--epochs 2 --batch-size 4 --lr 1e-3 --held-out 0.08

lock: install
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > requirements.lock
