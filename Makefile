PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: run test test-all lint env bench

run: env
	snakemake --profile local all
	@samerun status

test: lint
	pytest -m "not slow" $(PYTEST_ARGS)

test-all: lint
	pytest $(PYTEST_ARGS)

lint: env
	ruff check .
	ruff format --check .
	snakefmt --check workflow
	mypy

bench: env
	python -m benchmarks.speed

env: $(VENV)/.installed

$(VENV)/.installed: envs/requirements.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet -r envs/requirements.txt
	$(VENV)/bin/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@
