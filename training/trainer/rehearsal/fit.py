"""Whether a run fits its devices and, if it does not, the smallest change with which it would."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from training.devices.catalog import GIB, Gpu
from training.engine.backends import resolve_backends
from training.engine.grpo.needs import sampling_bytes, starting_model_bytes
from training.engine.hardware import GPU_LIBRARIES, Hardware
from training.engine.micro_batch import estimate_memory, sample_tokens
from training.engine.sharding import ranks_per_replica
from training.errors import UserError
from training.fingerprint import fingerprint
from training.settings.merging import LENGTHS
from training.settings.resolved import EngineSpec
from training.settings.samples import SEQUENCE
from training.trainer.preflight.model import describe_model
from training.trainer.rehearsal.make_believe import first_rank_of
from training.trainer.rehearsal.memory import peak_bytes

# CUDA, NCCL and gaps between tensors take the rest.
USABLE_FRACTION = 0.9
# A compiled block keeps fewer intermediate results than the rehearsal, which cannot compile.
COMPILED_FRACTION = 0.8


@dataclass(frozen=True)
class Need:
    """Of one device, at the peak of a step."""

    bytes: int
    micro_batch_size: int
    rehearsed: bool
    """False if a formula had to do, because what the model computes depends on values."""
    compiled: bool

    def fits(self, memory: int) -> bool:
        return self.bytes <= USABLE_FRACTION * memory

    def cannot_fit(self, memory: int) -> bool:
        """Beyond doubt. Between this and `fits`, only a try can tell."""
        return self.rehearsed and self.bytes * (COMPILED_FRACTION if self.compiled else 1) > memory


_needs: dict[str, Need] = {}


@dataclass(frozen=True)
class Placement:
    """A run on `nodes` times `spec.devices_per_node` devices."""

    spec: EngineSpec
    hardware: Hardware
    nodes: int

    @property
    def ranks(self) -> int:
        return self.nodes * self.spec.devices_per_node

    def need(self) -> Need:
        """The runs of a sweep mostly differ in settings that take no memory, and share one rehearsal."""
        free = {"seed": True, "train": set(LENGTHS), "optimizer": {"lr", "betas", "weight_decay"}}
        key = fingerprint(self.spec.model_dump(mode="json", exclude=free), repr(self.hardware), self.nodes)  # type: ignore[arg-type]
        if key not in _needs:
            _needs[key] = self._with_sampling(*self._rehearse())
        return _needs[key]

    def smallest_change(self) -> str | None:
        """The first of `_changes` that fits; None if none does."""
        for words, changed in self._changes():
            if changed._fits():
                cost = ", which gives other bits and so starts a new run" if self._has_other_bits(changed) else ""
                return f"{words} ({gibibytes(changed.need().bytes)}){cost}"
        return None

    def verdict(self) -> str:
        """For a run that does not fit."""
        if change := self.smallest_change():
            advice = f"It fits with {change}"
        else:
            fewer = "a smaller objective.sampling_batch_size, " * self.spec.sample.is_sampled
            advice = f"Take a smaller model, {fewer}shorter sequences or larger devices"
        return (
            f"a device needs {'' if self.need().rehearsed else 'about '}{gibibytes(self.need().bytes)}, and the "
            f"{self.hardware.name} has room for {gibibytes(USABLE_FRACTION * self.hardware.memory)}. {advice}"
        )

    def _rehearse(self) -> tuple[Need, str]:
        """Also returns the precision."""
        with first_rank_of(self.ranks, "cuda" if self.hardware.capability else "cpu") as device:
            backends = resolve_backends(self.spec, self.hardware, None)
            rows, compiled = backends.micro_batch_size, backends.compile
            if not self.spec.model.quantization:  # bitsandbytes reads the weights to pack them
                try:
                    return Need(peak_bytes(self.spec, backends, device), rows, True, compiled), backends.precision
                except UserError:
                    raise
                except Exception:  # a model may do anything with values, and fake tensors have none
                    pass
        state, per_token = estimate_memory(self.spec, backends.precision, self.ranks)
        state *= {None: 1, "8bit": 1 / 2, "4bit": 1 / 4}[self.spec.model.quantization]
        return Need(int(state + per_token * rows * sample_tokens(self.spec)), rows, False, compiled), backends.precision

    def _with_sampling(self, need: Need, precision: str) -> Need:
        """Sampling comes before a step, and so takes the room of its activations."""
        if not self.spec.sample.is_sampled:
            return need
        state = estimate_memory(self.spec, precision, self.ranks)[0]
        reference = starting_model_bytes(self.spec, precision) // ranks_per_replica(self.spec, self.ranks)
        sampling = int(state) + sampling_bytes(self.spec, precision)
        return replace(need, bytes=max(need.bytes, sampling) + reference)

    def _changes(self) -> Iterator[tuple[str, "Placement"]]:
        """From the one that costs least speed to the one that costs most. Hopeless kinds are passed over."""
        train, rows = self.spec.train, self.need().micro_batch_size
        sharding = {} if train.sharding == "full" else {"sharding": "full"}
        recomputing = [
            {"activation_checkpointing": kind}
            for kind in ("selective", True)
            if train.activation_checkpointing not in (kind, True)
        ]
        smaller = [{"micro_batch_size": size} for size in range(rows - 1, 0, -1) if train.batch_divisor % size == 0]
        kinds: list[Any] = [{}, sharding, *recomputing, *(sharding | kind for kind in recomputing)]
        smallest = smaller[-1] if smaller else {}
        least = kinds[-1] | smallest
        if self.spec.exact and train.sum_group == "auto" and self.nodes == 1:  # more nodes would send more with it
            kinds = [option for kind in kinds for option in (kind, kind | {"sum_group": 1})]
        for kind in kinds if self._with(kinds[-1] | smallest)._fits() else []:
            if self._with(kind | smallest)._fits():
                options = filter(None, (kind | size for size in [{}, *smaller]))
                yield from ((_words(option), self._with(option)) for option in options)
        for slices in (2, 4, 8):
            if slices > train.context_parallel and self.ranks % slices == 0 and self._can_split(slices):
                yield _words(split := least | {"context_parallel": slices}), self._with(split)
        nodes = 2 * self.nodes
        while nodes * self.spec.devices_per_node <= min(train.batch_sizes) * train.context_parallel:
            yield ", ".join(filter(None, [f"resources.nodes: {nodes}", _words(least)])), self._with(least, nodes)
            nodes *= 2

    def _has_other_bits(self, changed: "Placement") -> bool:
        def deciding(placement: Placement) -> tuple[Any, ...]:
            train, need = placement.spec.train, placement.need()
            is_fused_otherwise = need.compiled and train.activation_checkpointing == "selective"
            order_of_sums = placement.spec.exact and (need.micro_batch_size, train.sum_group)
            return train.context_parallel, is_fused_otherwise, order_of_sums

        return deciding(self) != deciding(changed)

    def _can_split(self, slices: int) -> bool:
        spec = self._with({"context_parallel": slices}).spec
        try:
            describe_model(spec)
        except UserError:
            return False
        return spec.sample == SEQUENCE

    def _fits(self) -> bool:
        return self.need().fits(self.hardware.memory)

    def _with(self, train: dict[str, Any], nodes: int | None = None) -> "Placement":
        spec = self.spec.model_copy(update={"train": self.spec.train.model_copy(update=train)})
        return replace(self, spec=spec, nodes=nodes or self.nodes)


def hardware_of(gpu: Gpu) -> Hardware:
    """With every optional library, so that no run is refused for the lack of one that its nodes do have."""
    return Hardware(gpu.name, gpu.memory, 1, gpu.capability, frozenset(GPU_LIBRARIES))


def gibibytes(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / 2**20:,.1f} MiB"


def _words(train: dict[str, Any]) -> str:
    return ", ".join(f"train.{key}: {str(value).lower()}" for key, value in train.items())
