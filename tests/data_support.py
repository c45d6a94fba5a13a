"""A tiny model with any inputs, and the command line run on it."""

import json
import tempfile
from pathlib import Path

import click
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from click.testing import CliRunner

from qtool.cli import main
from qtool.cli.data_options import data_options
from qtool.data.source import open_data
from qtool.graph.query import input_specs, output_names


class Model:
    """`inputs` is in ONNX text syntax. Each input NAME is passed through to the output NAME_out."""

    def __init__(self, *inputs):
        names = [declaration.split()[-1] for declaration in inputs]
        outputs = ", ".join(f"{declaration}_out" for declaration in inputs)
        body = "\n".join(f"{name}_out = Identity({name})" for name in names)
        text = f'<ir_version: 8, opset_import: ["": 17]> tiny ({", ".join(inputs)}) => ({outputs}) {{ {body} }}'
        self.proto = onnx.parser.parse_model(text)
        model = ir.from_proto(self.proto)
        self.inputs, self.outputs = input_specs(model), output_names(model)
        self.messages = ""

    def calibrate(self, data, *flags):
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(self.proto, path := Path(folder, "model.onnx"))
            arguments = [path, "--data", data, "-o", Path(folder, "calibration"), "--json", "--threads", 1, *flags]
            result = CliRunner().invoke(main, ["calibrate", *map(str, arguments)])
        self.messages = result.stderr
        return result

    def open(self, data, *flags):
        """The feeds, once `qtool calibrate` has accepted as many."""
        result = self.calibrate(data, *flags)
        assert result.exit_code == 0, result.stderr

        @click.command()
        @data_options
        def capture(data, data_options):
            opened.append(open_data(data, self.inputs, self.outputs, data_options))

        opened = []
        capture.main(["--data", str(data), *map(str, flags)], standalone_mode=False)
        assert json.loads(result.stdout)["feeds"] == opened[0].count == len(list(opened[0]))
        return opened[0]

    def values(self, data, *flags):
        """The first input of all feeds, joined on the first axis."""
        return np.concatenate([feed[self.inputs[0].name] for feed in self.open(data, *flags)])

    def refusal(self, data, *flags):
        """The message of a run that ends as bad input."""
        result = self.calibrate(data, *flags)
        assert result.exit_code == 2, result.stderr
        assert "Traceback" not in result.stderr
        return result.stderr


def ramp(*shape, dtype=np.float32):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def save(path, array=None, **arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    if arrays:
        np.savez_compressed(path, **arrays)
    else:
        np.save(path, array)
    return path


WORDS = ["[UNK]", "[CLS]", "[SEP]", "good", "bad", "café", ",", '"', "film", "[PAD]"]


def write_tokenizer(folder):
    pytest.importorskip("tokenizers")
    settings = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": None,
        "decoder": None,
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
        "model": {
            "type": "WordPiece",
            "vocab": {word: index for index, word in enumerate(WORDS)},
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }
    return write(folder / "tokenizer.json", json.dumps(settings))
