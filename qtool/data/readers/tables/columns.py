"""Which columns of a table are an index or the labels, and which go to each input of a model."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence

from qtool.data.items import log
from qtool.data.numbers import number_of
from qtool.data.readers.tables.table import Table, Vector, name_key
from qtool.data.request import Request
from qtool.data.shapes import batch_axis, fits, fixed_size, show_inputs
from qtool.errors import InputError, counted, listed
from qtool.feeds import InputSpec

LABEL_NAMES = ("label", "labels", "target", "class", "y")
INDEX_NAMES = ("index", "id", "idx", "Unnamed: 0", "__index_level_0__")

_CERTAIN_LABELS = ("label", "labels")  # the other names are also given to features
_SAMPLED_ROWS = 200
_FEW_CLASSES = 10
_CHOOSE = "choose the features with --columns"


class ColumnRoles:
    """The columns that are named like an index or a label, and the first rows, by which to check those names."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._rows = list(itertools.islice(table, _SAMPLED_ROWS))
        self.unnamed = {column for column in table.columns[:1] if table.header and not table.heading(column)}
        self.indexes = set(table.named(*INDEX_NAMES))
        self.labels = set(table.named(*LABEL_NAMES))
        self._others = sorted(table.numeric.intersection(table.columns) - self.unnamed - self.indexes)

    def values(self, column: int) -> list[float]:
        return [number_of(row.cells[column]) for row in self._rows]

    def counts_rows(self, column: int) -> bool:
        values = self.values(column)
        return len(values) > 1 and values[0] in (0, 1) and all(b == a + 1 for a, b in itertools.pairwise(values))

    def is_ambiguous(self, column: int) -> bool:
        """Return whether a column that is named like an index or a label could as well be a feature."""
        if column not in self._table.numeric:
            return False
        if column in self.indexes:
            values = self.values(column)
            return not self._is_whole(column) or (column != self._table.columns[0] and len(set(values)) < len(values))
        name, last = name_key(self._table.heading(column)), self._others[-1]
        if name == "y" and self._table.named("x") and len(self._others) > 2:
            return True
        if column == last or name in _CERTAIN_LABELS:
            return False
        return self._could_be_labels(last) or not (column == self._others[0] or self._is_whole(column))

    def _is_whole(self, column: int) -> bool:
        return all(value % 1 == 0 for value in self.values(column))

    def _could_be_labels(self, column: int) -> bool:
        """Return whether a column holds a few whole numbers, and is not one of a series such as pixel783."""
        is_numbered = re.search(r"[0-9]\W*$", self._table.heading(column))
        return not is_numbered and self._is_whole(column) and len(set(self.values(column))) <= _FEW_CLASSES


def assign_columns(table: Table, request: Request) -> dict[str, list[int]]:
    """Return the columns of each input. An optional one takes those of its name, or those that the others leave."""
    requested = request.options.columns
    chosen = set(table.select(requested))
    found = {spec: table.columns_for(spec.name) for spec in request.optional}
    named = {spec: columns for spec, columns in found.items() if columns and (not chosen or chosen >= set(columns))}
    _refuse_misfits(table, named)
    taken, refusals = {column for columns in named.values() for column in columns}, []
    by_name = {spec.name: columns for spec, columns in named.items()}
    if named and not request.wanted:
        return by_name
    for inputs in request.by_position():
        try:
            return _assign(table, [spec for spec in inputs if spec not in named], requested, taken) | by_name
        except InputError as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _assign(table: Table, inputs: list[InputSpec], requested: Sequence[str], taken: set[int]) -> dict[str, list[int]]:
    """Share out the columns that are not `taken`: by --columns, by name, or by what looks like features."""
    each = [(_widths(spec) or [1])[0] for spec in inputs]
    widths = _widths(inputs[0]) if len(inputs) == 1 else [sum(each)]
    if requested:
        groups = [group for word in requested if (group := [c for c in table.select([word]) if c not in taken])]
        if len(groups) == len(inputs) and all(map(_suits, itertools.repeat(table), groups, inputs)):
            return {spec.name: group for spec, group in zip(inputs, groups, strict=True)}
        columns = [column for group in groups for column in group]
    elif len(inputs) > 1 and table.header:
        return _by_name(table, inputs)
    elif len(inputs) == 1 and table.vectors and (columns := _among_arrays(table, inputs[0], taken)):
        return {inputs[0].name: columns}
    else:
        columns = _likely_features(table, widths, taken)
    if not _fits_width(columns, widths):
        columns = columns or [*table.columns, *(column for vector in _tensors(table) for column in vector.columns)]
        fact = f"gives {counted(len(columns), 'column')} ({listed(dict.fromkeys(map(table.name_of, columns)), '')})"
        fact += f", and the model takes {show_inputs(inputs)}"
        raise InputError(table.path, fact, f"{_CHOOSE}; text needs --tokenizer")
    if len(inputs) == 1:
        return {inputs[0].name: columns}
    remaining = iter(columns)
    return {spec.name: list(itertools.islice(remaining, count)) for spec, count in zip(inputs, each, strict=True)}


def _by_name(table: Table, wanted: Sequence[InputSpec]) -> dict[str, list[int]]:
    columns = {spec: table.columns_for(spec.name) for spec in wanted}
    if missing := [spec.name for spec, found in columns.items() if not found]:
        remedy = f"name the columns in the order of the inputs with --columns, or add --fill {missing[0]}=VALUE"
        raise InputError(table.path, f"has no column for the input{'s' * (len(missing) > 1)} {listed(missing)}", remedy)
    _refuse_misfits(table, columns)
    return {spec.name: found for spec, found in columns.items()}


def _refuse_misfits(table: Table, columns: Mapping[InputSpec, list[int]]) -> None:
    if misfits := [spec for spec, found in columns.items() if not _suits(table, found, spec)]:
        raise InputError(table.path, f"has too few or too many columns for {show_inputs(misfits)}", _CHOOSE)


def _among_arrays(table: Table, spec: InputSpec, taken: set[int]) -> list[int]:
    """Return the columns of a model's only input in a table that has arrays, or none if no choice suits it."""
    vectors = [vector for vector in table.vectors.values() if name_key(vector.name) not in LABEL_NAMES]
    suiting = {v.name: v.columns for v in vectors if v.columns[0] not in taken and _suits(table, v.columns, spec)}
    if spec.name in suiting:
        return suiting[spec.name]
    whole = [vector.name for vector in _tensors(table) if vector.name in suiting]
    if len(whole) == 1 and is_whole_sample(table.vectors[whole[0]], spec) and len(table.vectors[whole[0]].shape) > 1:
        return suiting[whole[0]]  # it has the very axes of the input
    if columns := _likely_features(table, _widths(spec), taken):
        if whole:
            log.warning(
                "%s: %s would also fit '%s'; to take it, name it in --columns", table.path, listed(whole), spec.name
            )
        return columns
    spread = {column for vector in table.vectors.values() for column in vector.columns}
    if plain := _likely_features(table, _widths(spec), taken | spread):
        suiting["the plain columns"] = plain
    if len(suiting) > 1:
        raise InputError(table.path, f"has several choices that fit '{spec.name}' ({listed(suiting, '')})", _CHOOSE)
    return next(iter(suiting.values()), [])


def _tensors(table: Table) -> list[Vector]:
    """Return the arrays that are not spread among the plain columns."""
    return [vector for vector in table.vectors.values() if vector.columns[0] >= len(table.columns)]


def is_whole_sample(vector: Vector, spec: InputSpec) -> bool:
    """Return whether a row's array has the axes of one sample."""
    return spec.shape is None or fits(vector.shape, sample_axes(spec))


def _suits(table: Table, columns: Sequence[int], spec: InputSpec) -> bool:
    vector = table.vector_of(columns)
    return bool(vector and is_whole_sample(vector, spec)) or _fits_width(columns, _widths(spec))


def _fits_width(columns: Sequence[int], widths: Sequence[int]) -> bool:
    return bool(columns) and (not widths or len(columns) in widths)


def _likely_features(table: Table, widths: Sequence[int], taken: set[int]) -> list[int]:
    """Return the columns other than an index, a label or words, with those too if the model's width needs them."""
    roles = ColumnRoles(table)
    named, words = roles.indexes | roles.labels, set(table.columns) - table.numeric
    ambiguous = set(filter(roles.is_ambiguous, named))
    if not widths:  # with any number of columns, only the name speaks against one
        ambiguous |= table.numeric.intersection(table.named("y", "class"))
    certain = named - ambiguous

    def without(left_out: set[int]) -> list[int]:
        # An unnamed first column is never a feature: taking it would shift every other by one.
        left_out = left_out | roles.unnamed | taken
        return [column for column in table.columns if column not in left_out]

    def ambiguity(columns: set[int]) -> InputError:
        fact = f"does not show whether {listed(map(table.name_of, sorted(columns)))} is among the model's features"
        return InputError(table.path, fact, _CHOOSE)

    if ambiguous and not widths:
        raise ambiguity(ambiguous)
    # Keeping a column of words never gives a feed: it leads to the message that names its first bad cell.
    for dropped in (words, set()):
        if _fits_width(columns := without(certain | dropped), widths):
            return columns
        if any(
            _fits_width(without(certain | dropped | out), widths) for out in (ambiguous, *({one} for one in ambiguous))
        ):
            raise ambiguity(ambiguous)
    for dropped in (words, set()):
        if _fits_width(columns := without(dropped), widths):
            if needed := certain.intersection(columns) - {*table.named("y")}:
                names = listed(map(table.name_of, sorted(needed)))
                log.warning("%s: %s is taken as a feature, as the model needs every column", table.path, names)
            return columns
        if _fits_width(columns := without(roles.indexes | dropped), widths):
            if table.named("label", "labels", "target"):
                raise ambiguity(named)
            return columns
    return []


def is_unbatched_vector(spec: InputSpec) -> bool:
    """Return whether the input is one sample's features, with no batch axis."""
    return len(spec.shape or ()) == 1 and (fixed_size(spec, 0) or 0) > 1


def sample_axes(spec: InputSpec) -> list[int | None]:
    """Return the input's sizes without the batch axis, with None for a dynamic one."""
    if spec.shape is None:
        return [None]
    axes = [size if isinstance(size, int) else None for size in spec.shape]
    return axes if is_unbatched_vector(spec) else [size for axis, size in enumerate(axes) if axis != batch_axis(spec)]


def _widths(spec: InputSpec) -> list[int]:
    """Return the numbers of columns that suit the input, for a whole sample or for one step. Empty means any."""
    axes = sample_axes(spec)
    if axes.count(None) == 1 and (len(axes) == 1 or axes == [1, None]):
        return []
    whole = math.prod(size or 1 for size in axes)
    return list(dict.fromkeys([whole, axes[1] or whole] if len(axes) == 2 else [whole]))
