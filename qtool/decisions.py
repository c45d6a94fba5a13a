"""What qtool decided for each node, stored in the written model's metadata so that `inspect` can explain it."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec

from qtool.errors import InputError
from qtool.version import __version__

METADATA_KEY = "qtool.decisions"
FORMAT_VERSION = 1
BIAS_OF_PRODUCT = "the bias of an int8 product"


@dataclass(frozen=True)
class Decision:
    """`rule` is the path that the node took, and `kernel` the operator that it should run as."""

    rule: str
    reason: str
    int8: bool
    kernel: str
    family: str = ""
    # For a node that the search moved: its share of the noise before, and what the move cost of the time or the size.
    noise_percent: float | None = None
    cost_percent: float | None = None


@dataclass(frozen=True)
class Codes:
    """The settings of a profile under which x86 no longer computes what the target does."""

    signed_activations: bool = False
    full_range_weights: bool = False

    @property
    def on_x86(self) -> str:
        wrong = ["its weights can give wrong outputs without VNNI"] * self.full_range_weights
        return ", and ".join(wrong + ["its signed activations can leave layers in float"] * self.signed_activations)


@dataclass(frozen=True, kw_only=True)
class _DecisionGroup(Decision):
    nodes: list[str]

    def decision(self) -> Decision:
        return Decision(**{name: value for name, value in vars(self).items() if name != "nodes"})


class _DecisionsHeader(msgspec.Struct):
    """What every format has, so that a newer entry is told from a damaged one."""

    format: int
    qtool: str


class _DecisionsDocument(_DecisionsHeader):
    config: str
    groups: list[_DecisionGroup]
    rescaled: dict[str, int] = msgspec.field(default_factory=dict)
    target: str | None = None
    last_logits: str | None = None
    codes: Codes = Codes()


@dataclass(frozen=True)
class Decisions:
    """`rescaled` names the tensors whose channels differ from the float model's by a gain each, with that axis."""

    config: str
    nodes: Mapping[str, Decision] = field(default_factory=dict)
    rescaled: Mapping[str, int] = field(default_factory=dict)
    written_by: str = __version__
    target: str | None = None  # the CPU class that they were made for
    last_logits: str | None = None  # the output that has only its last position
    codes: Codes = Codes()

    def to_json(self) -> str:
        alike = defaultdict(list)
        for name, decision in self.nodes.items():
            alike[decision].append(name)
        groups = [_DecisionGroup(**vars(decision), nodes=names) for decision, names in alike.items()]
        document = _DecisionsDocument(
            FORMAT_VERSION,
            self.written_by,
            self.config,
            groups,
            dict(self.rescaled),
            self.target,
            self.last_logits,
            self.codes,
        )
        content = msgspec.to_builtins(document)
        content["groups"] = [{key: v for key, v in group.items() if v is not None} for group in content["groups"]]
        if self.last_logits is None:
            del content["last_logits"]
        if self.codes == Codes():
            del content["codes"]
        return json.dumps(content, separators=(",", ":"))


def stored_decisions(metadata: Mapping[str, str], subject: object) -> Decisions | None:
    """The decisions in a model's metadata, or None if qtool did not write the model."""
    if METADATA_KEY not in metadata:
        return None
    try:
        content = json.loads(metadata[METADATA_KEY])
        if (header := msgspec.convert(content, _DecisionsHeader)).format > FORMAT_VERSION:
            fact = f"was written by qtool {header.qtool}, whose decisions this version cannot read"
            raise InputError(subject, fact, "upgrade qtool")
        document = msgspec.convert(content, _DecisionsDocument)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise InputError(subject, f"its '{METADATA_KEY}' metadata is damaged", "quantize the model again") from error
    nodes: dict[str, Decision] = {}
    for group in document.groups:
        nodes |= dict.fromkeys(group.nodes, group.decision())
    return Decisions(
        document.config, nodes, document.rescaled, document.qtool, document.target, document.last_logits, document.codes
    )
