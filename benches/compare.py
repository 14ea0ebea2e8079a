"""Times two builds of the command against each other, in turns, to find what a change has slowed.

python3 benches/compare.py benches/workloads.json OLD_NINETOOTH NEW_NINETOOTH

Each build tunes once. Under a workload that stays slower come the configs that the two chose, which
tell slower code from a worse choice.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from turns import ask

# A workload gets more rounds, up to the most, while the new build seems this much slower.
SUSPECT = 1.01


class Build:
    """A build of the command, running on a cache of its own."""

    def __init__(self, stack: ExitStack, ninetooth: Path, workloads: Path) -> None:
        cache = stack.enter_context(tempfile.TemporaryDirectory())
        self.ninetooth = ninetooth
        self.environment = os.environ | {"NINETOOTH_CACHE_DIR": cache}
        self.known_winners: set[str] = set()
        process = subprocess.Popen(
            [ninetooth, "bench", workloads, "--turns"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=self.environment,
        )
        self.process = stack.enter_context(process)

    def first_answer(self, number: int) -> float:
        """The seconds that it takes to make its inputs, tune, check and time a workload."""
        begin = time.monotonic()
        ask(self.process, number)
        return time.monotonic() - begin

    def new_winners(self) -> list[str]:
        """The configs that it has tuned since the last call, but those that made the inputs."""
        command = [str(self.ninetooth), "cache", "list"]
        lines = subprocess.check_output(command, text=True, env=self.environment).splitlines()
        winners = {line for line in lines if not line.startswith(("fill(", "cache:"))}
        new, self.known_winners = winners - self.known_winners, winners
        return sorted(new)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path)
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path)
    parser.add_argument("--rounds", type=int, nargs=2, default=[4, 24], metavar=("LEAST", "MOST"))
    parser.add_argument("--only", help="operators, separated by commas")
    options = parser.parse_args()
    least, most = options.rounds
    with ExitStack() as stack:
        old, new = (Build(stack, path, options.workloads) for path in (options.old, options.new))
        for number, workload in enumerate(json.loads(options.workloads.read_text())):
            if options.only and workload["op"] not in options.only.split(","):
                continue
            firsts = [build.first_answer(number) for build in (old, new)]
            winners = {"old": old.new_winners(), "new": new.new_winners()}
            ratios: list[float] = []
            while len(ratios) < least or len(ratios) < most and statistics.median(ratios) > SUSPECT:
                # Throttling comes in waves, and a fixed order could put one build in every trough.
                times = {old: 0.0, new: 0.0}
                for build in random.sample([old, new] * 2, 4):
                    times[build] += ask(build.process, number) / 2
                ratios.append(times[new] / times[old])
            print(
                f"{workload['op']} {workload['dtype']} {workload['shape']}:"
                f" {times[old]:.2f} and {times[new]:.2f} us,"
                f" {statistics.median(ratios) - 1:+.1%} over {len(ratios)} rounds;"
                f" first answers after {firsts[0]:.2f} and {firsts[1]:.2f} s",
                flush=True,
            )
            if statistics.median(ratios) > SUSPECT:
                for name, lines in winners.items():
                    for line in lines or ["the config of an earlier workload"]:
                        print(f"  {name}: {line}", flush=True)


if __name__ == "__main__":
    main()
