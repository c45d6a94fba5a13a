"""The sorts of move that the search can make. Each is a file here and a line in `proposers_for`."""

from qtool.config.schema import Config
from qtool.search.budget import Budget
from qtool.search.loop import Proposer
from qtool.search.noise import NoiseMap
from qtool.search.proposers.batch_rows import BatchRows
from qtool.search.proposers.bits import Bits
from qtool.search.proposers.layer_methods import LayerMethods
from qtool.search.proposers.model_methods import ModelMethods
from qtool.search.recipes import Recipe


def proposers_for(config: Config, noise: NoiseMap, budget: Budget) -> list[Proposer[Recipe]]:
    """Return them in the order of their turns. `Bits` can always reach the goals, so it comes last."""
    # A method for the whole model has all weights rounded anew, which a large model's budget cannot pay for.
    can_switch = 3 * noise.evaluator.rounding_work < budget.seconds
    return [
        BatchRows(noise.evaluator),
        *([ModelMethods()] if can_switch else []),
        *([LayerMethods(noise)] if config.search_fidelity else []),
        Bits(noise),
    ]
