"""Which columns of a table go to which input of a model."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from qtool.data.items import counted, log
from qtool.data.readers.tables.column_roles import ColumnRoles
from qtool.data.readers.tables.table import Table
from qtool.data.request import Request
from qtool.data.shapes import batch_axis, show_inputs
from qtool.errors import InputError, listed
from qtool.feeds import InputSpec

_CHOOSE = "choose the features with --columns"


def assign_columns(table: Table, request: Request) -> dict[str, list[int]]:
    wanted, requested = request.wanted, request.options.columns
    each = [(_widths(spec) or [1])[0] for spec in wanted]
    widths = _widths(wanted[0]) if len(wanted) == 1 else [sum(each)]
    if requested:
        columns = table.select(requested)
    elif len(wanted) > 1 and table.header:
        return _by_name(table, wanted)
    else:
        columns = _likely_features(table, widths)
    if not _suits(columns, widths):
        columns = columns or table.columns
        fact = f"gives {counted(len(columns), 'column')} ({listed(map(table.name_of, columns), '')})"
        raise InputError(
            table.path, f"{fact}, and the model takes {show_inputs(wanted)}", f"{_CHOOSE}; text needs --tokenizer"
        )
    if len(wanted) == 1:
        return {wanted[0].name: columns}
    remaining = iter(columns)
    return {spec.name: list(itertools.islice(remaining, count)) for spec, count in zip(wanted, each, strict=True)}


def _by_name(table: Table, wanted: Sequence[InputSpec]) -> dict[str, list[int]]:
    columns = {spec.name: table.called(spec.name) for spec in wanted}
    if missing := [name for name, found in columns.items() if not found]:
        remedy = f"name the columns in the order of the inputs with --columns, or add --fill {missing[0]}=VALUE"
        raise InputError(table.path, f"has no column for the input{'s' * (len(missing) > 1)} {listed(missing)}", remedy)
    if misfits := [spec for spec in wanted if not _suits(columns[spec.name], _widths(spec))]:
        raise InputError(table.path, f"has too few or too many columns for {show_inputs(misfits)}", _CHOOSE)
    return columns


def _suits(columns: Sequence[int], widths: Sequence[int]) -> bool:
    return bool(columns) and (not widths or len(columns) in widths)


def _likely_features(table: Table, widths: Sequence[int]) -> list[int]:
    """The columns without an index, a label or words, or with as many of those as the model's width needs."""
    roles = ColumnRoles(table)
    named, words = roles.indexes | roles.labels, set(table.columns) - table.numeric
    doubtful = set(filter(roles.is_doubtful, named))
    if not widths:  # with any number of columns, only the name speaks against one
        doubtful |= table.numeric.intersection(table.named("y", "class"))
    certain = named - doubtful

    def without(left_out: set[int]) -> list[int]:
        # An unnamed first column is never a feature: taking it would shift every other by one.
        return [column for column in table.columns if column not in left_out | roles.unnamed]

    def ambiguity(columns: set[int]) -> InputError:
        fact = f"does not show whether {listed(map(table.name_of, sorted(columns)))} is among the model's features"
        return InputError(table.path, fact, _CHOOSE)

    if doubtful and not widths:
        raise ambiguity(doubtful)
    # Keeping a column of words never gives a feed: it leads to the message that names its first bad cell.
    for dropped in (words, set()):
        if _suits(columns := without(certain | dropped), widths):
            return columns
        if any(_suits(without(certain | dropped | out), widths) for out in (doubtful, *({one} for one in doubtful))):
            raise ambiguity(doubtful)
    for dropped in (words, set()):
        if _suits(columns := without(dropped), widths):
            if taken := certain.intersection(columns) - {*table.named("y")}:
                names = listed(map(table.name_of, sorted(taken)))
                log.warning("%s: %s is taken as a feature, as the model needs every column", table.path, names)
            return columns
        if _suits(columns := without(roles.indexes | dropped), widths):
            if table.named("label", "labels", "target"):
                raise ambiguity(named)
            return columns
    return []


def is_bare_vector(spec: InputSpec) -> bool:
    """Whether the input is one sample's features, with no batch axis."""
    return bool(spec.shape and len(spec.shape) == 1 and isinstance(spec.shape[0], int) and spec.shape[0] > 1)


def sample_axes(spec: InputSpec) -> list[int | None]:
    if spec.shape is None:
        return [None]
    axes = [size if isinstance(size, int) else None for size in spec.shape]
    return axes if is_bare_vector(spec) else [size for axis, size in enumerate(axes) if axis != batch_axis(spec)]


def _widths(spec: InputSpec) -> list[int]:
    """The numbers of columns that suit the input: a whole sample, or one step of a sequence. None listed means any."""
    axes = sample_axes(spec)
    if axes.count(None) == 1 and (len(axes) == 1 or axes == [1, None]):
        return []
    whole = math.prod(size or 1 for size in axes)
    return list(dict.fromkeys([whole, axes[1] or whole] if len(axes) == 2 else [whole]))
