"""Scores the placement detectors on cases drawn at random, and lists what they get wrong.

python -m benchmarks.composed [--seeds 10] [--first-seed 0] [--every 5] [--write FOLDER] [SCENARIO...]
"""

import argparse
import gzip
import json
import sys
from pathlib import Path

from benchmarks.composed.builder import NodeBuilder
from benchmarks.composed.cases import SCENARIOS, compose, score
from benchmarks.score import report
from gpuwatch.model.recording import FORMAT, VERSION

HEADER = {"format": FORMAT, "version": VERSION, "node": "node-01"}


def write(folder: Path, stages: dict[str, NodeBuilder]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    labels = [{"file": f"{name}.jsonl.gz"} | node.label() for name, node in stages.items()]
    (folder / "labels.jsonl").write_text("".join(json.dumps(label) + "\n" for label in labels))
    for name, node in stages.items():
        with gzip.open(folder / f"{name}.jsonl.gz", "wt", compresslevel=1) as file:
            file.writelines(json.dumps(line) + "\n" for line in [HEADER, *node.frames()])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO")
    parser.add_argument("--seeds", type=int, default=10, help="how many cases to draw of each scenario")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--every", type=int, default=1, help="keep every Nth snapshot")
    parser.add_argument("--write", type=Path, metavar="FOLDER", help="write labelled recordings and score nothing")
    options = parser.parse_args()
    if unknown := set(options.scenarios) - set(SCENARIOS):
        parser.error(f"no scenario is called {min(unknown)}; there are {', '.join(SCENARIOS)}")
    if options.seeds < 1 or options.every < 1:
        parser.error("--seeds and --every must be positive")
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    stages = {f"{name}-{seed}": compose(name, seed) for name in options.scenarios or SCENARIOS for seed in seeds}
    if options.write:
        write(options.write, stages)
        return 0
    return int(not report("composed", {name: score(node, options.every) for name, node in stages.items()}))


if __name__ == "__main__":
    sys.exit(main())
