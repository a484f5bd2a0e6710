"""From a tree to an update: packing, advantages, losses, the step and checkpoints."""
