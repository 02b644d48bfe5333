PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: run test test-all test-quick lint env picture bench bench-gpu

run: env
	snakemake --profile local all

# Three workers on two cores, since many tests wait for Slurm or for a slowed-down trainer.
test test-all: lint $(VENV)/kernels
	pytest -n 3 --dist worksteal $(PYTEST_ARGS)

test-quick: lint
	pytest -n 3 --dist worksteal -m "not (slow or slurm or hub)" $(PYTEST_ARGS)

lint: $(VENV)/.dev
	ruff check .
	ruff format --check .
	snakefmt --check workflow
	lint-imports --no-cache
	mypy

picture: $(VENV)/.dev
	python docs/picture.py

bench: $(VENV)/.dev $(VENV)/peers
	python -m benchmarks.first_run
	python -m benchmarks.speed peers --peers $(VENV)/peers/bin/python
	python -m benchmarks.speed exact
	python -m benchmarks.speed cores
	python -m benchmarks.grpo
	python -m benchmarks.overheads
	python -m benchmarks.memory
	python -m benchmarks.planning
	python -m benchmarks.report

# For a GPU image with its own torch and transformers, and no network. Each part is also a target, and one that fails
# does not stop the others.
GPU_PARTS = gpu-tests gpu-main-job gpu-speed gpu-exact gpu-fp8 gpu-profile
ON_GPU = PYTHONUNBUFFERED=1 PYTHONPATH=$(CURDIR)/wheels/unpacked:$(CURDIR) $(PYTHON)
.PHONY: $(GPU_PARTS) gpu-ready

bench-gpu:
	$(MAKE) --keep-going $(GPU_PARTS)

$(GPU_PARTS): gpu-ready
gpu-ready:
	for wheel in $(wildcard wheels/*.whl); do $(PYTHON) -m zipfile -e $$wheel wheels/unpacked; done
	$(ON_GPU) -c "import pydantic, torch; torch.cuda.is_available() or exit('torch sees no GPU')"
gpu-tests:
	$(ON_GPU) -m pytest --noconftest --verbose tests/gpu
gpu-main-job:
	$(ON_GPU) -m benchmarks.main_job $(if $(TEXT),--text "$(TEXT)")
gpu-speed:
	$(ON_GPU) -m benchmarks.speed peers
gpu-exact gpu-fp8:
	$(ON_GPU) -m benchmarks.speed $(@:gpu-%=%)
gpu-profile:
	$(ON_GPU) -m benchmarks.step_profile

# What such an image lacks, to be fetched where there is a network.
GPU_PYTHON ?= 3.12
wheels:
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --dest $@ --python-version $(GPU_PYTHON) \
		--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
		$$(grep -E '^(annotated-types|backports.zstd|pydantic|torchao|typing-)' envs/requirements.txt | cut -d' ' -f1)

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

$(VENV)/peers: envs/requirements-peers.txt
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet -r envs/requirements-peers.txt
	touch $@
