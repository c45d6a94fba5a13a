"""Holding a search's prices to a timing of its result, where the target is this machine."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from qtool.analysis.execution.dearer import dearer_nodes
from qtool.analysis.execution.speed import is_below
from qtool.analysis.verification import Verification
from qtool.api.verify import timed_original, verify
from qtool.calibration.statistics import Calibration
from qtool.errors import counted
from qtool.passes.pipeline import FloatModels
from qtool.progress import stage
from qtool.runtime.scratch import move_weights_to_disk
from qtool.runtime.session import Session
from qtool.runtime.streamed import is_streamed
from qtool.search.run import SearchResult
from qtool.search.speed import Corrections

Found = TypeVar("Found")

_AS_FAST = 0.98  # two copies of one model differ by about this much
_SHORT_OF_PRICE = 0.7  # of the estimated speed-up, below which a profile is worth its time
# After the nodes' own prices, all int8 gets dearer: by what a border costs beyond its price, and then out of reach.
_INT8_FACTORS = (1.5, 1e3)
_REPEATING = "so the bytes may differ between runs; a named --target repeats them"


def never_slower(
    search: Callable[[Corrections], tuple[Found, SearchResult]],
    floats: FloatModels,
    calibration: Calibration,
    threads: int,
) -> tuple[Found, SearchResult, Verification, str]:
    """Search, and search again with corrected prices while the result is slower than float, or far from its price.

    The last of the results is a warning that this happened, if it did.
    """
    corrections, factors, note = Corrections(), iter(_INT8_FACTORS), ""
    while True:
        found, outcome = search(corrections)
        with stage("timing the result", 0.05):
            move_weights_to_disk(outcome.model)
            checked = verify(floats, outcome, calibration, threads)
            speedup, estimate = checked.speedup or 1.0, 1 / (outcome.time or 1.0)
            is_first = corrections == Corrections()
            can_profile = is_first and not is_streamed(floats.reference)  # a profile needs the whole model in memory
            if not outcome.prices or speedup >= max(1.0, _SHORT_OF_PRICE * estimate * can_profile):
                break
            # Prices are for one thread, and more threads wait for each other on a busy machine.
            original, calls = timed_original(calibration, floats, outcome, 1)
            is_slower = speedup < 1 and is_below(
                original, Session(outcome.model, 1), calls, calibration.workload, _AS_FAST
            )
            del original
            dearer = dearer_nodes(floats.folded, outcome.model, outcome.prices, calls) if can_profile else {}
        if dearer:
            corrections = Corrections(dearer)
            fact = f"{counted(len(dearer), 'node')} took far longer in int8 on this CPU than priced"
        elif is_slower and (factor := next(factors, None)):
            corrections = replace(corrections, int8_factor=factor)
            fact = f"a first result ran at {speedup:.2f}x the speed of float on this CPU"
        else:
            break
        note = note or f"{fact}. qtool corrected the prices and searched again, {_REPEATING}"
        del found, outcome
    return found, outcome, checked, note
