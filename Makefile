PYTHON ?= python3
BIN := .venv/bin

# Handed over through the environment, unexpanded, so that any path stays one piece of text.
export PLAYSHARDS_DEMO_DATA := $(value DATA)
unexport DATA

# The tests start hundreds of processes, which should neither compile the source anew nor compete with torch's threads.
unexport PYTHONDONTWRITEBYTECODE
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --dist worksteal

# mypy and import-linter look for a package's parts inside its folder. Nothing else needs these links.
LINKS := playshards/envs playshards/pipeline playshards/shard_tools

.PHONY: demo test quick lint wheel-test

demo: .venv/installed
	$(BIN)/python -m benchmarks.demo

test: lint
	$(PYTEST) -n 3

quick: .venv/installed
	$(PYTEST) -n 2 -m "not slow"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

wheel-test: .venv/installed
	$(BIN)/python -m tests.installed wheel

$(LINKS):
	ln -s ../$(@F) $@

.venv/installed: requirements-dev.txt setup.cfg | $(LINKS)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements-dev.txt -e .
	touch $@
