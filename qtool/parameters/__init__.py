"""From a plan and statistics to numbers: ranges, smoothing, equalization, rounding and bias correction."""
