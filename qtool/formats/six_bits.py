"""Weights that take 6 bits in the file, and run on the int8 kernels. The runtime unpacks them as it loads the model.

They leave about twice the noise of 8 bits for half of the bytes that those add to 4.
"""

from qtool.config.schema import Choice, Rule
from qtool.formats.dynamic import PerRow
from qtool.formats.format import LayerFormat
from qtool.formats.lookup import Lookup
from qtool.numerics.layouts import Layout
from qtool.numerics.six_bits import BITS, GROUP, LARGEST, ZERO_POINT
from qtool.ops.layer import Layer
from qtool.ops.spec import OpSpec


class _SixBits(LayerFormat):
    name = "six-bit"
    bits, largest_code, zero_point = BITS, LARGEST, ZERO_POINT
    pairs = False

    def suits(self, layer: Layer, spec: OpSpec, rule: Rule) -> bool:
        return super().suits(layer, spec, rule) and layer.has_whole_blocks(GROUP)

    def is_chosen(self, choice: Choice) -> bool:
        return False

    def rounding(self, layout: Layout) -> bool | str:
        return self.name


class Product6(_SixBits, PerRow):
    description = f"its weights take 6 bits in the file; {PerRow.description}"


class Lookup6(_SixBits, Lookup):
    description = "looks up rows of a table that takes 6 bits in the file"


PRODUCT6, LOOKUP6 = Product6(), Lookup6()
