"""Bounds on input, set well above real use. docs/limits.md lists them for users."""

MAX_NESTING = 24
MAX_INLINED_NODES = 1_000_000
MAX_FOLDED_BYTES = 1 << 30
MAX_UNPACKED_BYTES = 64 << 30
MAX_FEED_BYTES = 2 << 30
MAX_IMAGE_PIXELS = 200_000_000
MAX_CONFIG_BYTES = 16 << 20
MAX_CALIBRATION_BYTES = 12 << 30
MAX_SETTINGS_BYTES = 256 << 20  # the largest published tokenizers take some tens of MB
MAX_LINE_CHARACTERS = 64 << 20
MAX_PRINTED_BYTES = 64 << 20
MAX_GENERATED_FEEDS = 100_000
