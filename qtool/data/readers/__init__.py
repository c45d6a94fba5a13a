"""One reader for each format. `python` and `synthetic` read no data files, so `source` calls them by name."""

from qtool.data.readers.arrays.files import ARRAYS, ONNX_TENSORS
from qtool.data.readers.audio.reader import AUDIO
from qtool.data.readers.images.reader import IMAGES
from qtool.data.readers.tables.reader import TABLES
from qtool.data.readers.text.reader import TEXT

# A file goes to the first reader that claims it.
READERS = (ONNX_TENSORS, ARRAYS, IMAGES, AUDIO, TEXT, TABLES)
