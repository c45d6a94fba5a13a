"""Quantize models for each runtime, run them there beside float and a peer, and write the table for the docs."""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks import markdown
from benchmarks.case import Case, model_bytes, read_feeds
from benchmarks.environment import detect
from benchmarks.fidelity import Fidelity
from benchmarks.process import HERE, module_command, qtool_command
from benchmarks.runtimes import engines

TARGETS = (*engines.TIMED, *engines.EMULATED)
# The peer of each model is the setting of onnxruntime's quantizer that suits it.
PEERS = {"mobilenetv3": "ort-tuned", "silero": "ort-dynamic", "minilm": "ort-dynamic", "crnn": "ort-dynamic"}
_ROUNDS, _FEEDS = 9, 4


def quantized(case: Case, target: str, peer: str) -> list[Path]:
    """Return the peer's model and qtool's. The peer's does not depend on the target, and is made once."""
    ours, theirs = case.output(f"qtool-{target}"), case.output(peer)
    ours.parent.mkdir(exist_ok=True)
    ours.unlink(missing_ok=True)
    command = [*qtool_command(), "quantize", case.model, "--data", case.calibration, "--target", target, "-o", ours]
    commands = [
        [*command, "--threads", "1"],
        *[[*module_command("benchmarks.peers"), peer, case.folder]] * (not theirs.exists()),
    ]
    with (log := ours.with_suffix(".log")).open("w") as output:
        for command in commands:
            subprocess.run(command, stdout=output, stderr=output, check=False)
    if not (ours.exists() and theirs.exists()):
        sys.exit(f"error: {case.folder.name} could not be quantized; see {log}")
    return [theirs, ours]


def measure(case: Case, target: str) -> dict:
    peer = PEERS[case.folder.name]
    models = [case.model, *quantized(case, target, peer)]
    feeds = list(itertools.islice(read_feeds(case.evaluation), _FEEDS if target in engines.TIMED else 1))
    floats, *others = engines.run(target, [(model, feeds) for model in models], _ROUNDS)
    if floats.error:
        sys.exit(f"error: the float {case.folder.name} does not run on {target}: {floats.error}")

    def figures(outcome: engines.Outcome) -> dict | None:
        if outcome.error:
            return None
        # OpenVINO gives an output under every name that its tensor had.
        names = [name for name in floats.outputs[0] if name in outcome.outputs[0]]
        fidelity = Fidelity(case.task, len(names))
        for feed, wanted, got in zip(feeds, floats.outputs, outcome.outputs, strict=True):
            fidelity.add([wanted[name] for name in names], [got[name] for name in names], feed)
        ratios = (before / after for before, after in zip(floats.costs, outcome.costs, strict=True))
        return {"ratio": round(statistics.median(ratios), 2), "sqnr_db": fidelity.worst_sqnr_db}

    emulated = f"qemu as a {engines.EMULATED[target]}" if target in engines.EMULATED else ""
    return {
        "target": target,
        "model": case.folder.name,
        "on": f"{floats.version}, {emulated or detect([])['CPU']}",
        "float": round(statistics.median(floats.costs)),
        "qtool": figures(others[1]),
        "peer": figures(others[0]),
        "size": round(model_bytes(models[-1]) / model_bytes(case.model), 2),
    }


def render(rows: list[dict]) -> str:
    def cells(found: dict | None) -> list[str]:
        if found is None:
            return ["does not run", ""]
        return [f"{found['ratio']:.2f}x", "broken" if found["sqnr_db"] is None else f"{found['sqnr_db']:.1f} dB"]

    parts = []
    for (target, on), group in itertools.groupby(rows, lambda row: (row["target"], row["on"])):
        unit, gain = ("M instructions", "Fewer instructions") if target in engines.EMULATED else ("ms", "Speed-up")
        lines = [
            [
                row["model"],
                f"{row['float'] / 1e6:,.1f} {unit}",
                *cells(row["qtool"]),
                f"{row['size']:.0%}",
                f"{PEERS[row['model']]}: {', '.join(filter(None, cells(row['peer'])))}",
            ]
            for row in group
        ]
        parts += [f"`{target}`: {on}", markdown.table(["Model", "Float", gain, "SQNR", "Size", "Peer"], lines)]
    return "\n\n".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.runtimes.compare", description=__doc__)
    parser.add_argument("work", type=Path, metavar="WORK_DIR", help="the folder that benchmarks.build filled")
    parser.add_argument("--targets", nargs="*", choices=TARGETS, default=TARGETS, help="[all]")
    parser.add_argument("--models", nargs="+", choices=PEERS, default=list(PEERS), help="[all]")
    parser.add_argument("--docs", type=Path, default=HERE.parent / "docs", metavar="DIR", help="[the checkout's]")
    arguments = parser.parse_args()
    record = arguments.docs / "runtimes.json"
    rows = {(row["target"], row["model"]): row for row in json.loads(record.read_text())} if record.exists() else {}

    def ordered() -> list[dict]:
        return [rows[key] for key in itertools.product(TARGETS, PEERS) if key in rows]

    for target, name in itertools.product(arguments.targets, arguments.models):
        if not (case := Case(arguments.work.resolve() / name)).task_file.exists():
            sys.exit(f"error: {case.folder} is not built; run `python -m benchmarks.build DATA_DIR WORK_DIR {name}`")
        print(f"{target}: {name}", file=sys.stderr)
        rows[target, name] = measure(case, target)
        record.write_text(json.dumps(ordered(), indent=1) + "\n")
    markdown.place(text := render(ordered()), arguments.docs / "benchmarks.md", "runtimes")
    print(text)


if __name__ == "__main__":
    main()
