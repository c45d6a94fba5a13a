"""Models that take tokens."""

import shutil
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

from benchmarks.case import Feed, Workload
from benchmarks.models.obtain import export
from benchmarks.models.sentences import read_sentences

BATCH = 4
PASSAGE_TOKENS = 32
TOKEN_AXES = ("batch", "sequence")


def distilbert(data: Path, model: Path) -> Workload:
    repo = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    calibration, evaluation = (_padded_batches(repo, part, token_types=False) for part in read_sentences(data))
    export("AutoModelForSequenceClassification", repo, calibration[0], model, open_axes=TOKEN_AXES)
    return Workload("classify", calibration, evaluation)


def minilm(data: Path, model: Path) -> Workload:
    repo = "Xenova/all-MiniLM-L6-v2"
    calibration, evaluation = read_sentences(data)
    shutil.copyfile(hf_hub_download(repo, "onnx/model.onnx"), model)
    parts = calibration, evaluation[:400]
    return Workload("embed", *(_padded_batches(repo, part, token_types=True) for part in parts))


def distilgpt2(data: Path, model: Path) -> Workload:
    repo = "distilbert/distilgpt2"
    calibration, evaluation = (_passages(repo, part, count=64) for part in read_sentences(data))
    export("AutoModelForCausalLM", repo, calibration[0], model, open_axes=TOKEN_AXES, use_cache=False)
    return Workload("classify", calibration, evaluation)


def _padded_batches(repo: str, sentences: list[str], *, token_types: bool) -> list[Feed]:
    tokenizer, feeds = AutoTokenizer.from_pretrained(repo), []
    for start in range(0, len(sentences), BATCH):
        encoded = tokenizer(sentences[start : start + BATCH], padding="longest", return_token_type_ids=token_types)
        feeds.append({name: np.array(rows, np.int64) for name, rows in encoded.items()})
    return feeds


def _passages(repo: str, sentences: list[str], count: int) -> list[Feed]:
    """Running text without padding, so that every position's next token counts in the score."""
    tokenizer = AutoTokenizer.from_pretrained(repo)
    stream = [token for sentence in sentences for token in tokenizer(f" {sentence} .")["input_ids"]]
    rows = np.array(stream[: count * PASSAGE_TOKENS], np.int64).reshape(count, 1, PASSAGE_TOKENS)
    return [{"input_ids": row, "attention_mask": np.ones_like(row)} for row in rows]
