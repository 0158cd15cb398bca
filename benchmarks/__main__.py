"""Runs the suites: each module here but the harness is one, unless its name starts with an underscore."""

import argparse
import importlib
import pkgutil

import benchmarks
from benchmarks import harness


def main() -> None:
    modules = [module.name for module in pkgutil.iter_modules(benchmarks.__path__)]
    suites = [name for name in modules if name != "harness" and not name.startswith("_")]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time foothill beside its peers.")
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(suites)}; by default the quick ones")
    parser.add_argument("--check", action="store_true", help="check the values and fill the caches, but time nothing")
    parser.add_argument("-k", dest="only", default="", metavar="TEXT", help="only the cases or tables named so")
    parser.add_argument("--seconds", type=float, help="how long to time each contender of each case")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.suites if name not in suites]:
        parser.error(f"no suite named {unknown[0]!r}; there are {', '.join(suites)}")

    harness.settings = harness.Settings(arguments.check, arguments.only, arguments.seconds)
    for name in arguments.suites or suites:
        suite = importlib.import_module(f"benchmarks.{name}")
        if arguments.suites or not (getattr(suite, "DOWNLOADS", False) or getattr(suite, "SLOW", False)):
            suite.main()


if __name__ == "__main__":
    main()
