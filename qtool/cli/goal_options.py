"""The goals, which `quantize` searches for and `inspect` gates on."""

from collections.abc import Callable

import click

from qtool.cli.common import Number


def _kinds(_context: click.Context, _parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    pairs = [text.rpartition("=") for text in texts]
    if not all(name for name, _, _ in pairs):
        raise click.BadParameter("write it like '--output-kind logits=classes'.")
    return {name: kind.strip().lower() for name, _, kind in pairs}


labels_option = click.option("--labels", metavar="FILE", help="The data's classes, for accuracy; or 'folders'.")

# fmt: off
_FLAGS = (
    click.option("--min-sqnr", type=Number(), metavar="DB", help="Goal: signal-to-noise ratio of every output."),
    click.option("--min-agreement", type=Number(0, 100), metavar="PERCENT", help="Goal: answers that stay the same."),
    click.option("--min-neighbours", type=Number(0, 100), metavar="PERCENT", help="Goal: embeddings' top ten kept."),
    click.option("--max-kl", type=Number(0), metavar="NATS", help="Goal: mean KL divergence from the float model."),
    labels_option,
    click.option("--max-accuracy-drop", type=Number(0, 100), metavar="POINTS", help="Goal: accuracy lost on --labels."),
    click.option("--metric", metavar="FILE.py:FUNCTION", help="Your own score: function(outputs, reference, feed)."),
    click.option("--max-metric-drop", type=Number(0), metavar="AMOUNT", help="Goal: the fall in its mean."),
    click.option("--output-kind", "output_kinds", multiple=True, metavar="NAME=KIND", callback=_kinds,
                 help="Read an output as signal, classes, tokens, ctc, probability, multi-label, embedding, "
                      "detections or state."),
    click.option("--compare", type=click.Choice(["lines", "words"], case_sensitive=False),
                 help="With a command: what --min-agreement counts in its output [lines]."),
    click.option("--tolerance", type=Number(0), metavar="AMOUNT", help="With a command: numbers this close are equal."),
    click.option("--score", metavar="REGEX", help="With a command: captures the score for --max-metric-drop."),
)
# fmt: on


def goal_options(command: Callable[..., None]) -> Callable[..., None]:
    for flag in reversed(_FLAGS):
        flag(command)
    return command
