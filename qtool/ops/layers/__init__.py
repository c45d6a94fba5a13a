"""The kinds of layer. Every file here holds one, and needs no registering."""

import importlib
import pkgutil

from qtool.ops.layer import LayerKind

_MODULES = (importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__))
LAYER_KINDS: dict[str, LayerKind] = {module.KIND.name: module.KIND for module in _MODULES}
