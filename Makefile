PYTHON ?= python3
BIN := .venv/bin

# Handed over through the environment, unexpanded, so that any path stays one piece of text.
export PLAYSHARDS_DEMO_DATA := $(value DATA)
unexport DATA

.PHONY: demo test quick lint wheel-test

demo: .venv/installed
	$(BIN)/python -m benchmarks.demo

test: lint
	$(BIN)/pytest -n 2

quick: .venv/installed
	$(BIN)/pytest -n 2 -m "not slow"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel-test: .venv/installed
	$(BIN)/python -m tests.installed wheel

.venv/installed: requirements-dev.txt setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements-dev.txt -e .
	touch $@
