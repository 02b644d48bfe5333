"""Defaults for a model that has been trained already. At the rate of pretraining it would forget what it knows."""

from typing import Any

# By whether the objective is DPO or GRPO, and whether only an adapter is trained.
RATES = {(False, False): 5e-5, (False, True): 2e-4, (True, False): 1e-6, (True, True): 1e-5}
WARMUP_RATIO, WARMUP_STEPS = 0.05, 20


def with_tuning_defaults(values: dict[str, Any]) -> dict[str, Any]:
    """Of a run's settings before they are validated. Whoever names a rate gets no warm-up that was not asked for."""
    sections = [values.get(key) or {} for key in ("model", "from", "objective", "optimizer", "schedule")]
    if not all(isinstance(section, dict) for section in sections):
        return values
    model, origin, objective, optimizer, schedule = sections
    if "lr" in optimizer or not (model.get("pretrained") or origin.get("load") == "weights"):
        return values
    if schedule.get("warmup_steps") is None and schedule.get("warmup_ratio") is None:
        # A share would make every rate depend on the length, and a longer run could not go on from a shorter one.
        is_open_ended = schedule.get("name", "cosine") not in ("cosine", "linear") or schedule.get("decay_until_step")
        schedule = schedule | ({"warmup_steps": WARMUP_STEPS} if is_open_ended else {"warmup_ratio": WARMUP_RATIO})
    rate = RATES[objective.get("name") in ("dpo", "grpo"), values.get("peft") is not None]
    return values | {"optimizer": optimizer | {"lr": rate}, "schedule": schedule}
