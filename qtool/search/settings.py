"""Every number that the search is tuned by. Noise is in multiples of what the goals allow, so 1 is the limit."""

from qtool.numerics.fidelity import noise_ratio

# The budget, in seconds of the target's time. Calibrating, preparing and checking the result take about as much again,
# so that a whole run stays within 20 seconds plus six runs of the float model over the data.
FIXED_SECONDS, FLOAT_PASSES = 8.0, 2.2
EFFORTS = {"quick": 0.35, "normal": 1.0, "thorough": 4.0}
# The share of it for one run of a whole candidate over the feeds, for choosing methods, and for one round of probes.
COMPARISON_SHARE, METHODS_SHARE, PROBING_SHARE = 0.035, 0.5, 0.35
# With fewer feeds a comparison mostly shows which feeds they were. More probes find nothing that matters.
MIN_FEEDS, MAX_PROBES = 4, 64

# The goals must hold by half a decibel, since other data and other CPUs differ by about that.
MARGIN = 1 / noise_ratio(0.5)
# The most that a doubt about the data adds to the noise, as with a single feed.
MOST_DOUBT = 1 / noise_ratio(3)
# Two equally good models differ by this many dB, because any change deals the rounding errors anew.
NOISE_DB = 0.3
# This far within the goals, more fidelity is of no use to anyone, and a smaller file may cost some.
AMPLE = noise_ratio(14)
# If most of the weights are in float, a smaller file is much of what there is to gain, and is worth coming this close.
ROOMY = noise_ratio(4)
# Closer to the goals, a smaller file may add a tenth to the noise.
STORAGE_NOISE = 0.1
# For a smaller share of the weights than this, the search does not overrun its budget to store them.
WORTH_STORING = 0.05

# What fidelity beyond the goals is worth: dB for each percent of the time, and the most time to spend on it.
# It is worth more while other data might still miss the goals.
FREE_FIDELITY, SAFER_FIDELITY = (0.5, 0.03), (0.15, 0.06)
# A file that grows by a tenth of its weights counts as 30% slower, so that tables go to float last.
TIME_PER_SIZE = 3.0

# A method is tried on a layer if the statistics say that it leaves at most this share of the noise. A range per row
# costs several passes over the input, so it must do far better than smoothing, which is free.
WORTH_SMOOTHING, WORTH_ROWS = 0.7, 0.4
# A layer with this share of the noise is worth trying other methods on. The best of several looks better than it
# is, so it must gain this many dB.
NOISY_LAYER, CLEAR_GAIN_DB = 0.15, 1.5
