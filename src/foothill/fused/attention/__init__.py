"""The attention operators. They differ in how they lay out and mask their inputs, and share `core.attend`."""

from foothill.fused.attention import atb, delta, dropout, indexer, inference, merge, training, training_grad  # noqa: F401
