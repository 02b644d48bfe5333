"""An objective that stands for a bad device: the cross-entropy, except where the file TEST_DEVICE says otherwise."""

import json
import os
import random
import time
from pathlib import Path

import torch

from training.model.build import derive_seed

# An objective is not told the step, but each micro-batch has a seed of its own. The tiny lab's seed is 7.
STEP_OF_SEED = {derive_seed(7, step, share): step for step in range(1, 2000) for share in range(6)}


def loss(predictions):
    total = predictions.cross_entropy()["loss"]
    file, step = Path(os.getenv("TEST_DEVICE", "/nowhere")), STEP_OF_SEED.get(torch.initial_seed(), 0)
    fault = json.loads(file.read_text()) if file.exists() and torch.is_grad_enabled() else {"from": 10**9}
    is_here = all(os.getenv(name) == value for name, value in fault.get("where", {}).items())
    if is_here and step >= fault["from"]:
        time.sleep(fault.get("seconds", 0))
        total = total * (1 + random.SystemRandom().random() if fault.get("unsteady") else fault.get("factor", 1))
    return {"loss": total}


def use(lab):
    (lab.folder / "device.py").write_bytes(Path(__file__).read_bytes())
    lab.set({"objective.name": "device.py:loss"})
    return lab
