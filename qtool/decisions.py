"""What qtool decided for each node, stored in the written model's metadata so that `inspect` can explain it."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

from qtool.errors import InputError
from qtool.version import __version__

METADATA_KEY = "qtool.decisions"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Decision:
    """`rule` is the path that the node took, and `kernel` the operator that it should run as."""

    rule: str
    reason: str
    int8: bool
    kernel: str
    family: str = ""


@dataclass(frozen=True)
class Decisions:
    """`rescaled` names the tensors whose channels differ from the float model's by a gain each, with that axis."""

    config: str
    nodes: Mapping[str, Decision] = field(default_factory=dict)
    rescaled: Mapping[str, int] = field(default_factory=dict)
    written_by: str = __version__

    def to_json(self) -> str:
        alike = defaultdict(list)
        for name, decision in self.nodes.items():
            alike[decision].append(name)
        groups = [asdict(decision) | {"nodes": names} for decision, names in alike.items()]
        document = {"format": FORMAT_VERSION, "qtool": self.written_by, "config": self.config, "groups": groups}
        return json.dumps(document | {"rescaled": dict(self.rescaled)}, separators=(",", ":"))


def stored_decisions(metadata: Mapping[str, str], subject: object) -> Decisions | None:
    """The decisions in a model's metadata, or None if qtool did not write the model."""
    if METADATA_KEY not in metadata:
        return None
    try:
        document = json.loads(metadata[METADATA_KEY])
        if document["format"] > FORMAT_VERSION:
            fact = f"was written by qtool {document['qtool']}, whose decisions this version cannot read"
            raise InputError(subject, fact, "upgrade qtool")
        nodes = {
            str(name): Decision(str(g["rule"]), str(g["reason"]), bool(g["int8"]), str(g["kernel"]), str(g["family"]))
            for g in document["groups"]
            for name in g["nodes"]
        }
        rescaled = {name: int(axis) for name, axis in dict(document.get("rescaled", {})).items()}
        return Decisions(str(document["config"]), nodes, rescaled, str(document["qtool"]))
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise InputError(subject, f"its '{METADATA_KEY}' metadata is damaged", "quantize the model again") from error
