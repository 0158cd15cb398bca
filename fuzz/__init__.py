"""A differential fuzzer of whole programs: `python -m fuzz --help`."""
