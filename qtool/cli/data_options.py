"""--data and the flags of its readers, for every command that takes data."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable
from typing import Any

import click

from qtool.cli.common import FILE, Number
from qtool.data.options import DECIMAL_MARKS, FILE_HOLDS, INTERPOLATIONS, LAYOUTS, RESIZE_MODES, YES_OR_NO, DataOptions


def _numbers(text: str) -> tuple[float, ...]:
    numbers = tuple(float(part) for part in re.split(r"\s*[,;\s]\s*", text.strip("[]() ")))
    if not all(map(math.isfinite, numbers)):
        raise ValueError(text)
    return numbers


def _sizes(text: str) -> tuple[int, ...]:
    sizes = tuple(int(part) for part in re.split("[,x]", text.strip("[]() ").lower()))
    if min(sizes) < 0:
        raise ValueError(text)
    return sizes


def _image_size(text: str) -> tuple[int, int]:
    sizes = _sizes(text)
    if len(sizes) > 2 or 0 in sizes:
        raise ValueError(text)
    return sizes[0], sizes[-1]


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",") if name.strip())


def _assignments(parse: Callable[[str], Any]) -> Callable[[tuple[str, ...]], dict[str, Any]]:
    def parse_all(texts: tuple[str, ...]) -> dict[str, Any]:
        pairs = [text.rsplit("=", 1) for text in texts]
        values = {name.strip(): parse(value) for name, value in pairs}
        if len(values) < len(pairs):
            raise ValueError(texts)
        return values

    return parse_all


def _parsed(flag: str, metavar: str, parse: Callable[[Any], Any], example: str, text: str, **more: Any) -> Any:
    def convert(_context: click.Context, _parameter: click.Parameter, value: Any) -> Any:
        try:
            return parse(value) if value else None
        except ValueError:
            once = ", once for each name" if more.get("multiple") else ""
            raise click.BadParameter(f"write it like '{flag} {example}'{once}.") from None

    return click.option(flag, metavar=metavar, callback=convert, help=text, **more)


def _choice(flag: str, choices: tuple[str, ...], text: str) -> Any:
    return click.option(flag, type=click.Choice(choices, case_sensitive=False), help=text)


def _count(flag: str, text: str) -> Any:
    return click.option(flag, type=click.IntRange(min=1), metavar="N", help=text)


# fmt: off
_FLAGS = (
    click.option("--data", metavar="DATA",
                 help="File or folder of arrays, images, text, audio or table rows; FILE.py:FUNCTION; or 'random'."),
    _count("--max-feeds", "Use an even, repeatable sample of at most N feeds."),
    _count("--batch-size", "Samples in a feed, if the model leaves that open [1]."),
    _parsed("--state", "OUTPUT=INPUT", _assignments(str.strip), "h_out=h_in",
            "Carry an output into the next feed. Repeatable.", multiple=True),
    _parsed("--fill", "INPUT=VALUES", _assignments(_numbers), "scale=1.0",
            "Give an input the same numbers in every feed. Repeatable.", multiple=True),
    _parsed("--shape", "INPUT=SIZES", _assignments(_sizes), "x=1,3,224,224",
            "Settle an input's dynamic axes. Repeatable.", multiple=True),
    _choice("--file-holds", FILE_HOLDS, "Arrays: what one file holds [told from the shapes]."),
    click.option("--preprocessor", type=FILE, metavar="FILE",
                 help="Images, audio: a preprocessor_config.json [beside the model]. Flags win over it."),
    _parsed("--mean", "R,G,B", _numbers, "0.485,0.456,0.406", "Images: subtracted from pixels in 0..1 [0]."),
    _parsed("--std", "R,G,B", _numbers, "0.229,0.224,0.225", "Images: divides the pixels after --mean [1]."),
    click.option("--pixel-max", type=Number(), metavar="V",
                 help="Images: the value of white before --mean and --std, such as 255 [1]."),
    _parsed("--image-size", "HxW", _image_size, "480x640", "Images: the size, if the model leaves it open."),
    _choice("--resize", RESIZE_MODES, "Images: how to reach the size [crop]."),
    click.option("--crop-fraction", type=Number(), metavar="F",
                 help="Images: the share of the shorter edge that the crop keeps, such as 0.875 [1]."),
    _choice("--interpolation", INTERPOLATIONS, "Images: the resizing filter [bilinear]."),
    _choice("--layout", LAYOUTS, "Images: the order of axes [told from the model]."),
    click.option("--bgr", is_flag=True, help="Images: give the channels as blue, green, red."),
    click.option("--tokenizer", type=FILE, metavar="FILE", help="Text: a tokenizer.json [beside the model]."),
    _count("--max-length", "Text: cut each text to N tokens [the model's, its export's, or 512]."),
    _parsed("--columns", "A,B,...", _names, "age,height", "Text, tables: the columns to use, by name or number."),
    _choice("--header", YES_OR_NO, "Text, tables: whether the first row names the columns [told from the file]."),
    _choice("--decimal", DECIMAL_MARKS, "Tables: the decimal mark [told from the file]."),
    _count("--sample-rate", "Audio: resample to N Hz [the files' rate]."),
    _count("--window", "Audio, tables: samples or rows in a window [the model's length]."),
    _count("--hop", "Audio, tables: the step from one window to the next [the window]."),
)
# fmt: on


def data_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add --data and the readers' flags. The command gets two keywords: `data` and `data_options`."""

    @functools.wraps(command)
    def with_data(*, data: str | None, **others: Any) -> None:
        values = {field.name: others.pop(field.name) for field in dataclasses.fields(DataOptions)}
        options = DataOptions(**{name: value for name, value in values.items() if value is not None})
        if data is None and not others.get("command"):
            options.refuse_without_data()
        command(data=data, data_options=options, **others)

    for flag in reversed(_FLAGS):
        flag(with_data)
    return with_data
