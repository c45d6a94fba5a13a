"""The one objective by which the search keeps or drops a candidate."""

import math
from dataclasses import dataclass, replace

# Costs are in shares of the float model's time. All of its bytes count as half of that time, and noise that just meets
# the goals as a fifth of it.
SIZE_WEIGHT, NOISE_WEIGHT = 0.5, 0.2
# Whoever asks for 4 bits wants the small file, so little but a goal buys more bytes.
NARROW_SIZE_WEIGHT = 8.0
# Any change deals the rounding errors anew, so two equally good models differ by about 0.3 dB.
CHANCE = 1.07
# The prices cannot tell apart two models whose costs are closer than this.
MIN_GAIN = 0.001


@dataclass(frozen=True)
class Figures:
    """What a candidate is judged by. `time` and `size` are shares of the float model's.

    `noise` and `excess` are those of the worst output, in multiples of the noise power that its goals allow. `excess`
    says whether the goals hold. `noise` is smoother and includes the confidence margin, so it ranks candidates.
    """

    time: float
    size: float
    noise: float
    excess: float
    size_weight: float = SIZE_WEIGHT

    @property
    def meets_goals(self) -> bool:
        return self.excess <= 1


def cost(figures: Figures) -> tuple[bool, float]:
    """Return a key that is least for the best candidate."""
    # Changed answers grow with the root of the noise. Above 1, other data may miss the goals, and it counts in full.
    noise = max(math.sqrt(figures.noise), figures.noise)
    return not figures.meets_goals, figures.time + figures.size_weight * figures.size + NOISE_WEIGHT * noise


def beats(new: Figures, old: Figures) -> bool:
    """Return whether `new` costs less than `old` by more than chance explains."""
    misses, value = cost(replace(new, noise=new.noise * CHANCE))
    return (misses, value + MIN_GAIN) < cost(old)
