"""GRPO: each step samples answers to some prompts, scores them, and trains on those that beat their group.

An answer depends only on the weights, the seed, the step and the prompts that are sampled with it, so a run can be
repeated like any other. The loss itself is `grpo` in `model/objectives.py`.
"""
