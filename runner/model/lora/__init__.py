"""Many LoRA adapters on one copy of the weights. Each token of a step has its own, or none."""
