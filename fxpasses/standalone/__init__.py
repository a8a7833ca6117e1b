"""Models that run without Dynamo: `compile`, `save` and `load`. Start reading at `model`."""
