PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: run test test-all test-quick lint env bench bench-gpu

run: env
	snakemake --profile local all

# Three workers on two cores, since many tests wait for Slurm or for a slowed-down trainer.
test test-all: lint $(VENV)/kernels
	pytest -n 3 --dist worksteal $(PYTEST_ARGS)

test-quick: lint
	pytest -n 3 --dist worksteal -m "not slow" $(PYTEST_ARGS)

lint: $(VENV)/.dev
	ruff check .
	ruff format --check .
	snakefmt --check workflow
	lint-imports --no-cache
	mypy

bench: $(VENV)/.dev
	python -m benchmarks.first_run
	python -m benchmarks.speed
	python -m benchmarks.overheads
	python -m benchmarks.memory
	python -m benchmarks.planning

# Installs nothing, so that it also runs in a GPU image that has its own torch and transformers.
bench-gpu:
	@$(PYTHON) -c "import accelerate, pydantic, pytest" || { echo "pip install accelerate pydantic pytest"; exit 1; }
	$(PYTHON) -c "import torch; torch.cuda.is_available() or exit('torch sees no GPU')"
	$(PYTHON) -m pytest tests/gpu
	$(PYTHON) -m benchmarks.speed

env: $(VENV)/.installed

$(VENV)/.installed: envs/requirements.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet -r envs/requirements.txt
	$(VENV)/bin/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.installed envs/requirements-dev.txt
	$(VENV)/bin/pip install --quiet -r envs/requirements-dev.txt
	touch $@

# Only flash-attn's Python and Triton code is wanted, so nothing is compiled.
$(VENV)/kernels: $(VENV)/.dev envs/requirements-kernels.txt
	rm -rf $@
	[ "$$(uname)" != Linux ] || FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE FLASH_ATTENTION_FORCE_BUILD=TRUE \
		$(VENV)/bin/pip install --quiet --no-deps --no-build-isolation --target $@ -r envs/requirements-kernels.txt
	mkdir -p $@
