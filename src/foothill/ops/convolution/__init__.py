"""Convolutions of any rank. Inside this package a tensor is [batch, *space, group, channel], whatever its strides."""
