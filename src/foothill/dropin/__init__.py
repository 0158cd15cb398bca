"""The packages that Ascend programs import."""
