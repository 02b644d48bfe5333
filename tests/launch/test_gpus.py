"""What differs on a machine with GPUs. `nvidia-smi` is a stand-in that lists two."""

import os
import subprocess
import sys

import pytest

from tests.support.lab import wait_until
from training.launch import devices
from training.launch.side_jobs import evaluation_gpus, host_bytes
from training.settings.resources import Resources
from training.store.backends import keep_backends, read_backends
from training.store.files import write_json
from training.trainer.diagnosis import diagnose

STAND_IN = """#!/bin/sh
echo "GPU-aaa, NVIDIA H100 80GB HBM3, 81559, 1000"
echo "GPU-bbb, NVIDIA H100 80GB HBM3, 81559, 30000"
"""
TAKE = """
import os, sys
from training.devices.local import take_gpus
take_gpus(int(sys.argv[1]), or_share_with=int(sys.argv[2]) << 20 if sys.argv[2:] else None)
print(os.environ["CUDA_VISIBLE_DEVICES"], flush=True)
sys.stdin.read()
"""


@pytest.fixture
def two_gpus(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(STAND_IN)
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    devices._gpus_here.cache_clear()
    yield
    devices._gpus_here.cache_clear()


def test_runs_and_evaluations_get_gpus_of_their_own(two_gpus, tmp_path):
    takers = []

    def take(*words):
        with (out := tmp_path / f"taker-{len(takers)}").open("w") as file:
            takers.append(subprocess.Popen([sys.executable, "-c", TAKE, *words], stdin=subprocess.PIPE, stdout=file))
        return lambda: out.read_text().strip()

    try:
        assert [wait_until(take("1"), "a GPU") for _ in range(2)] == ["GPU-aaa", "GPU-bbb"]
        waiting = take("2")
        assert wait_until(take("1", "20000"), "a share of the GPU with room") == "GPU-bbb"
        assert not waiting()
        for taker in takers[:2]:
            taker.kill()
        assert wait_until(waiting, "both GPUs") == "GPU-aaa,GPU-bbb"
    finally:
        for taker in takers:
            taker.kill()
            taker.wait()


def test_auto_finds_the_kind_and_keeps_to_the_visible_ones(two_gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    settled = devices._settle(Resources(device="cuda", devices_per_node="auto"), "local", True, True)
    assert (settled.devices_per_node, settled.known_gpu.name) == (1, "H100")


def test_what_auto_came_to_belongs_to_a_kind_of_device(tmp_path):
    write_json(tmp_path / "backends.json", {"precision": "fp32"})  # as the first release wrote it
    write_json(tmp_path / "jobs/a/attempts/00001/start.json", {"started": 1})
    write_json(tmp_path / "jobs/a/attempts/00001/setup.json", {"hardware": {"device": "cpu"}})
    assert read_backends(tmp_path, "cuda") is None
    for precision in ("bf16-mixed", "fp16-mixed"):
        keep_backends(tmp_path, "cuda", {"precision": precision})
    assert [read_backends(tmp_path, kind)["precision"] for kind in ("cpu", "cuda")] == ["fp32", "bf16-mixed"]


BEFORE_THE_FORK = """
import os, sys, types
from training.devices import local
from training.launch import devices, replay, supervisor
devices.count_local_gpus()
assert "torch" not in sys.modules  # so nothing can have touched CUDA
resources = types.SimpleNamespace(device="cpu")
supervisor.import_trainer(types.SimpleNamespace(settings=types.SimpleNamespace(resources=resources)))
assert not sys.modules["torch"].cuda.is_initialized()
print(*(os.environ[name] for name in ("CUDA_VISIBLE_DEVICES", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")))
"""


@pytest.mark.slow
def test_cuda_is_untouched_before_the_fork_and_the_compilers_cache_on_the_node(two_gpus, tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_CACHE_DIR")}
    environment |= {"SLURM_TMPDIR": str(tmp_path / "node"), "CUDA_VISIBLE_DEVICES": "0,1"}
    visible, *caches = subprocess.check_output([sys.executable, "-c", BEFORE_THE_FORK], env=environment).split(b" ")
    assert visible == b"" and all(cache.startswith(bytes(tmp_path / "node")) for cache in caches)


def test_side_jobs_follow_the_model_and_each_kind_of_memory_error_names_what_helps(new_lab):
    lab = new_lab({"train.activation_checkpointing": True})
    lab.run(())
    spec = lab.run(()).specs[0]
    for message in ("CUDA out of memory.", "NCCL error\nCuda failure 2 'out of memory'", "CUBLAS_STATUS_ALLOC_FAILED"):
        reason, advice = diagnose(RuntimeError(message), spec)
        assert reason == "out of memory" and "micro_batch_size" in advice and "checkpointing" not in advice

    def needs(parameters, largest):
        write_json(spec.check / "check.json", {"model": {"parameters": parameters, "largest_tensor": largest}})
        return evaluation_gpus(spec), host_bytes("export", spec) >> 30

    resources = Resources(device="cuda", gpu="H100", devices_per_node=8)
    on_gpus = {"settings": spec.settings.model_copy(update={"resources": resources})}
    spec = spec.model_copy(update=on_gpus | {"engine": spec.engine.model_copy(update={"devices_per_node": 8})})
    assert [needs(8 * 10**9, 128256 * 4096), needs(70 * 10**9, 128256 * 8192)] == [(1, 10), (3, 18)]
