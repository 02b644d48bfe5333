"""What the tests' warm process imports. It keeps nothing of samerun, which each job takes from its own snapshot."""

import importlib
import sys

for module in (
    "training.model",  # keeps transformers from importing torchao, as in a job
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "transformers.modeling_utils",
    "transformers.generation.utils",
):
    importlib.import_module(module)
del sys.modules["training.model"], sys.modules["training"]
