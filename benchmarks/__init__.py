"""Speed, measured beside peers. `python -m benchmarks --help` tells how to run it."""
