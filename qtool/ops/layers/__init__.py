"""The kinds of layer. Every subclass of `LayerKind` in this folder is one, and needs no registering."""

import importlib
import pkgutil

from qtool.ops.layer import LayerKind

for _found in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_found.name}")
LAYER_KINDS: dict[str, LayerKind] = {kind.name: kind() for kind in LayerKind.__subclasses__()}
