import json
import sys

import onnx
import pytest
from data_support import Model, ramp, write, write_tokenizer

BERT = Model("int64[batch,length] input_ids", "int64[batch,length] attention_mask")


@pytest.fixture
def tokenizer(tmp_path):
    return "--tokenizer", write_tokenizer(tmp_path)


def ids(feeds):
    return [feed["input_ids"][0].tolist() for feed in feeds]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffgood, café\r\n\r\n  \r\nbad\r\n"),
        ("a.txt", "good, café\nbad".encode("utf-16")),
        ("a.jsonl", '{"id": "a", "text": "good, café"}\n\n{"id": "b", "text": "bad"}\n'),
        ("a.txt", "good, cafe\u0301\nbad"),
        ("a.jsonl", '"good, café"\n"bad"\n'),
        ("a.json", '[\n{"remark": "good, café", "stars": 5},\n{"remark": "bad", "stars": 1}\n]'),
        ("a.csv", 'label,text\n1,"good,\ncafé"\n0,bad\n'),
        ("a.csv", "Reviews\n\nremark;stars\ngood, café;5\nbad;1\n"),
        ("a.csv", "text\ngood, café\nbad\n"),
        ("a.csv", "text;label\ngood, café;#DIV/0!\nbad;0\n"),
        ("a.csv", 'Reviews\n,text\n0,"good, café"\n1,bad\n'),
        ("a.tsv", "good, café\t1\nbad\t0\n"),
    ],
)
def test_text_formats(tmp_path, tokenizer, name, content):
    assert ids(BERT.open(write(tmp_path / name, content), *tokenizer)) == [[1, 3, 6, 5, 2], [1, 4, 2]]


def test_a_lone_quote_in_tsv_is_text(tmp_path, tokenizer):
    path = write(tmp_path / "a.tsv", 'sentence\tlabel\n" good\t1\nbad\t0\n')
    assert ids(BERT.open(path, *tokenizer)) == [[1, 7, 3, 2], [1, 4, 2]]
    assert ids(BERT.open(write(path, '" good\t1\nbad "\t0\n'), *tokenizer)) == [[1, 7, 3, 2], [1, 4, 7, 2]]
    assert "line 2: opens a quote" in BERT.refusal(write(tmp_path / "a.csv", 'id,text\n1,"good\n2,bad\n'), *tokenizer)


def test_a_fixed_length_pads_and_cuts(tmp_path, tokenizer):
    model = Model(*(f"int32[1,5] {name}" for name in ("attention_mask", "input_ids", "position_ids")))
    short, long = model.open(write(tmp_path / "a.txt", "bad\ngood good good good film\n"), *tokenizer)
    assert ids([short, long]) == [[1, 4, 2, 9, 9], [1, 3, 3, 3, 2]]
    assert short["attention_mask"].tolist() == [[1, 1, 1, 0, 0]]
    assert short["position_ids"].tolist() == [[0, 1, 2, 3, 4]]


def test_a_batch_is_padded_to_its_longest(tmp_path, tokenizer):
    path = write(tmp_path / "a.txt", "bad\ngood good good\n")
    (feed,) = BERT.open(path, *tokenizer, "--batch-size", 2, "--max-length", 4)
    assert feed["input_ids"].tolist() == [[1, 4, 2, 9], [1, 3, 3, 2]]
    assert feed["attention_mask"].tolist() == [[1, 1, 1, 0], [1, 1, 1, 1]]


def test_pairs_get_segments_and_a_decoder_an_empty_cache(tmp_path, tokenizer):
    model = Model("int64[batch,n] input_ids", "int64[batch,n] token_type_ids", "float[batch,2,past,4] past_key")
    path = write(tmp_path / "a.csv", "left,right\ngood,bad\n")
    (feed,) = model.open(path, *tokenizer, "--columns", "right,left")
    assert ids([feed]) == [[1, 4, 2, 3, 2]]
    assert feed["token_type_ids"].tolist() == [[0, 0, 0, 1, 1]]
    assert feed["past_key"].shape == (1, 2, 0, 4)
    assert "--columns" in model.refusal(path, *tokenizer)


@pytest.mark.parametrize(("limit", "length"), [(4, 4), (550, 550), (1e30, 512), (float("inf"), 512), (None, 512)])
def test_the_limit_in_the_tokenizers_config_counts(tmp_path, tokenizer, limit, length):
    write(tmp_path / "tokenizer_config.json", json.dumps({"model_max_length": limit}))
    assert ids(BERT.open(write(tmp_path / "a.txt", "good " * 600), *tokenizer)) == [[1, *[3] * (length - 2), 2]]


def with_stale_settings(path):
    stale = {
        "truncation": {"direction": "Right", "max_length": 5, "strategy": "LongestFirst", "stride": 0},
        "padding": {
            "strategy": {"Fixed": 5},
            "direction": "Right",
            "pad_id": 9,
            "pad_type_id": 0,
            "pad_token": "[PAD]",
        },
    }
    write(path, json.dumps(json.loads(path.read_text()) | stale))


SENTENCE = {"sentence_bert_config.json": {"max_seq_length": 20}}
TRANSFORMERS = {"tokenizer_config.json": {"model_max_length": 30, "max_length": 5}}


@pytest.mark.parametrize(
    ("files", "flags", "length", "origin"),
    [
        ({}, (), 5, "the truncation saved in tokenizer.json"),
        (TRANSFORMERS, (), 30, "model_max_length in tokenizer_config.json"),
        (TRANSFORMERS | SENTENCE, (), 20, "max_seq_length in sentence_bert_config.json"),
        (TRANSFORMERS | SENTENCE, ("--max-length", 40), 40, "--max-length"),
        (TRANSFORMERS | {"config.json": {"n_positions": 24}}, (), 24, "n_positions in config.json"),
        (TRANSFORMERS | {"config.json": {"max_position_embeddings": -1}}, (), 30, "model_max_length"),
        (TRANSFORMERS | {"config.json": ["of another program"]}, (), 30, "model_max_length"),
        ({"tokenizer_config.json": {"model_max_length": 1e30}}, (), 512, "qtool's default"),
    ],
)
def test_texts_are_cut_as_the_users_library_would_and_qtool_says_so(tmp_path, files, flags, length, origin):
    path = write_tokenizer(tmp_path / "onnx")
    with_stale_settings(path)
    for name, content in files.items():
        write(tmp_path / name, json.dumps(content))
    feeds = BERT.open(write(tmp_path / "a.txt", "bad\n" + "good " * 600), "--tokenizer", path, *flags)
    assert ids(feeds) == [[1, 4, 2], [1, *[3] * (length - 2), 2]]
    assert f"1 of 2 texts cut to {length} tokens ({origin}" in " ".join(BERT.messages.split())
    BERT.open(write(tmp_path / "a.txt", "bad film good"), "--tokenizer", path, *flags)
    assert "cut to" not in BERT.messages


@pytest.mark.parametrize("batch", ["batch", "2"])
def test_texts_are_cut_to_the_positions_that_the_model_has(tmp_path, tokenizer, batch):
    model = Model(f"int64[{batch},n] input_ids", f"int64[{batch},n] position_ids")
    model.proto.graph.initializer.append(onnx.numpy_helper.from_array(ramp(21), "table"))
    model.proto.graph.node.append(onnx.helper.make_node("Gather", ["table", "position_ids"], ["y"]))
    model.proto.graph.output.append(onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [None, None]))
    result = model.calibrate(write(tmp_path / "a.txt", "bad\n" + "good " * 50), *tokenizer)
    assert result.exit_code == 0
    assert "1 of 2 texts cut to 21 tokens (the most that the model runs on)" in " ".join(model.messages.split())


@pytest.mark.parametrize(("kind", "padding"), [("bool", True), ("int64", 1), ("float", -float("inf"))])
@pytest.mark.parametrize("length", ["n", 4])
def test_a_key_padding_mask_marks_the_padding(tmp_path, tokenizer, kind, padding, length):
    model = Model(f"int64[2,{length}] tokens", f"{kind}[2,{length}] src_key_padding_mask")
    (feed,) = model.open(write(tmp_path / "a.txt", "bad\ngood film\n"), *tokenizer)
    assert feed["src_key_padding_mask"].tolist() == [[0, 0, 0, padding], [0, 0, 0, 0]]


@pytest.mark.parametrize(("config", "pad"), [({}, 0), ({"pad_token": None, "eos_token": {"content": "[SEP]"}}, 2)])
def test_a_decoders_tokenizer_needs_no_padding_token(tmp_path, tokenizer, config, pad):
    settings = json.loads(tokenizer[1].read_text().replace("[PAD]", "plot")) | {"post_processor": None}
    write(tokenizer[1], json.dumps(settings))
    write(tmp_path / "tokenizer_config.json", json.dumps(config))
    model = Model(*(f"int64[batch,n] {name}" for name in ("input_ids", "attention_mask", "position_ids")))
    (feed,) = model.open(write(tmp_path / "a.txt", "bad film\ngood\n"), *tokenizer, "--batch-size", 2)
    assert [array.tolist() for array in feed.values()] == [[[4, 8], [3, pad]], [[1, 1], [1, 0]], [[0, 1], [0, 0]]]


@pytest.mark.parametrize("batch", ["batch", "2"])
def test_an_empty_cache_has_the_size_of_the_batch(tmp_path, tokenizer, batch):
    model = Model(f"int64[{batch},n] input_ids", f"float[{batch},3,n,4] past_key")
    (feed,) = model.open(write(tmp_path / "a.txt", "good\nbad film\n"), *tokenizer, "--batch-size", 2)
    assert feed["past_key"].shape == (2, 3, 0, 4)


def test_a_model_of_strings_needs_no_tokenizer(tmp_path):
    assert Model("string[batch] x").values(write(tmp_path / "a.txt", "a b\nc\n")).tolist() == ["a b", "c"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Köln, café", "cp1252"),
        ("déjà größe ±0,5 £3 ½ °C", "cp1252"),
        ("Это очень хороший фильм, мне понравилось", "cp1251"),
        ("Köln, café", "utf-16-le"),
        ("Köln, café", "utf-16-be"),
        ("很好", "utf-16"),
        ("±±± \x1b[0m ¿", "utf-8"),
        ("これはとても良い映画でした。", "cp932"),
    ],
)
def test_encodings(tmp_path, text, encoding):
    model = Model("string[batch] x")
    assert model.values(write(tmp_path / "a.txt", text.encode(encoding))).tolist() == [text]
    assert ("is not UTF-8" in model.messages) == encoding.startswith("cp")


def test_commas_in_every_sentence_do_not_part_the_columns(tmp_path):
    path = write(tmp_path / "a.csv", "good, really;1\n")
    assert Model("string[batch] x").values(path).tolist() == ["good, really"]


def test_an_accent_late_in_a_large_file_tells_the_encoding(tmp_path):
    path = write(tmp_path / "a.txt", ((" " * 999 + "\n") * 1100 + "Köln, café\n").encode("cp1252"))
    assert Model("string[batch] x").values(path).tolist() == ["Köln, café"]


def test_refusals(tmp_path, tokenizer, monkeypatch):
    path = write(tmp_path / "a.jsonl", '{"text": "good"}\n')
    assert "pass --tokenizer" in BERT.refusal(path)
    assert "did you mean 'text'" in BERT.refusal(path, *tokenizer, "--columns", "txet")
    assert "no token ids" in Model("float[1,4] x").refusal(path, *tokenizer)
    assert "not tokenizer_config.json" in BERT.refusal(path, "--tokenizer", write(tmp_path / "t.json", "{}"))
    assert "not a usable" in BERT.refusal(path, "--tokenizer", write(tmp_path / "t.json", '{"model": 3}'))
    assert "line 2: is not JSON" in BERT.refusal(write(tmp_path / "b.jsonl", '"good"\n{"text":\n'), *tokenizer)
    assert "'```json" in BERT.refusal(write(tmp_path / "b.jsonl", '```json\n"good"\n```\n'), *tokenizer)
    assert "no samples" in BERT.refusal(write(tmp_path / "c.txt", "\n\n"), *tokenizer)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert "extra 'text'" in BERT.refusal(path, *tokenizer)
