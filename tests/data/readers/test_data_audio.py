import json
import struct

import numpy as np
import pytest
import soundfile
from data_support import Model, write
from numpy.testing import assert_allclose

GUID_TAIL = bytes.fromhex("000000001000800000aa00389b71")
WHOLE = Model("float[batch,samples] x")


def tone(rate, hertz=440, seconds=0.05):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)


def wav(path, raw, rate=16000, bits=32, encoding=3, channels=1, extensible=False):
    frame = channels * bits // 8
    layout = struct.pack("<HHIIHH", 0xFFFE if extensible else encoding, channels, rate, rate * frame, frame, bits)
    layout += (struct.pack("<HHIH", 22, bits, 0, encoding) + GUID_TAIL) * extensible
    raw = raw if isinstance(raw, bytes) else np.asarray(raw, "<f4").tobytes()
    chunks = ((b"LIST", b"odd"), (b"fmt ", layout), (b"data", raw))
    body = b"".join(name + struct.pack("<I", len(data)) + data + b"\0" * (len(data) % 2) for name, data in chunks)
    return write(path, b"RIFF" + struct.pack("<I", len(body) + 4) + b"WAVE" + body)


@pytest.mark.parametrize("extensible", [False, True])
@pytest.mark.parametrize("bits", [8, 16, 24, 32])
def test_integer_encodings(tmp_path, bits, extensible):
    levels = [round(value * 2 ** (bits - 1)) + 128 * (bits == 8) for value in tone(16000)]
    raw = b"".join(level.to_bytes(bits // 8, "little", signed=bits > 8) for level in levels)
    path = wav(tmp_path / "a.WAV", raw, bits=bits, encoding=1, extensible=extensible)
    assert_allclose(WHOLE.values(path)[0], tone(16000), atol=max(2.0**-bits, 1e-7))


@pytest.mark.parametrize(
    ("encoding", "raw", "levels"), [(7, b"\xff\x80\x00", [0, 32124, -32124]), (6, b"\xd5\xaa\x2a", [8, 32256, -32256])]
)
def test_telephone_encodings(tmp_path, encoding, raw, levels):
    path = wav(tmp_path / "a.wav", raw, bits=8, encoding=encoding)
    assert Model("int16[batch,samples] x").values(path).tolist() == [levels]


def test_stereo_is_mixed_unless_the_model_takes_it(tmp_path):
    path = wav(tmp_path / "a.wav", [[0.5, 0], [0.25, -0.25]], channels=2)
    assert WHOLE.values(path).tolist() == [[0.25, 0]]
    assert Model("float[batch,2,samples] x").values(path).tolist() == [[[0.5, 0.25], [0, -0.25]]]
    assert Model("float[batch,samples,1] x").values(path).tolist() == [[[0.25], [0]]]


@pytest.mark.parametrize("rate", [8000, 44100, 48000])
def test_resampling_keeps_the_tone_and_drops_what_would_alias(tmp_path, rate):
    path = wav(tmp_path / "a.wav", tone(rate) + tone(rate, 12000) * (rate > 24000), rate)
    values = WHOLE.values(path, "--sample-rate", 16000)
    assert_allclose(values[0, 50:-50], tone(16000)[50:-50], atol=1e-3)
    assert_allclose(WHOLE.values(path, "--sample-rate", 16000, "--window", 100).ravel(), values[0], atol=1e-6)


@pytest.mark.parametrize(
    "length", [0, 0x7FFF0000, 0x7FFFEFFC, 0x7FFFF000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFDB, 0xFFFFFFFF]
)
def test_a_recorder_may_leave_the_length_unwritten(tmp_path, length):
    path = wav(tmp_path / "a.wav", [0.5, -0.25])
    write(path, path.read_bytes().replace(b"data\x08\0\0\0", b"data" + struct.pack("<I", length)))
    assert WHOLE.values(path).tolist() == [[0.5, -0.25]]
    write(path, path.read_bytes() + b"LIST\x10\0\0\0INFOINAM\4\0\0\0abc\0")  # as GStreamer ends a stream
    assert WHOLE.values(path).tolist() == [[0.5, -0.25]]


@pytest.mark.parametrize("length", [12, 1 << 30, 3 << 30])
def test_any_other_length_that_the_file_lacks_means_that_it_was_cut(tmp_path, length):
    path = wav(tmp_path / "a.wav", [0.5, -0.25])
    write(path, path.read_bytes().replace(b"data\x08\0\0\0", b"data" + struct.pack("<I", length)))
    assert f"is cut short: it has 8 of {length:,} bytes" in WHOLE.refusal(path)


def test_rf64_from_a_pipe_is_read_and_a_cut_one_is_named(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", [0.5, -0.25, 0.125], 16000, "FLOAT", format="RF64")
    whole = path.read_bytes()
    assert WHOLE.values(write(path, whole[:20] + bytes(24) + whole[44:])).tolist() == [[0.5, -0.25, 0.125]]
    assert "is cut short: it has 8 of 12 bytes" in WHOLE.refusal(write(path, whole[:-4]))


@pytest.mark.parametrize("hop", [30_000, 150_000])
def test_windows_of_a_long_recording_are_cut_from_the_whole(tmp_path, hop):
    sound = np.random.default_rng(0).uniform(-1, 1, 310_000).astype(np.float32)
    windows = WHOLE.values(wav(tmp_path / "a.wav", sound), "--window", 70_000, "--hop", hop)
    padded = np.pad(sound, (0, 70_000))
    assert len(windows) == 1 + -(-240_000 // hop)
    assert all((window == padded[number * hop :][:70_000]).all() for number, window in enumerate(windows))


def test_each_file_is_a_stream_of_windows(tmp_path):
    for name in "ab":
        wav(tmp_path / f"{name}.wav", np.arange(1, 9) / 8, 8000)
    model = Model("float[1,4] x", "float[2,batch,3] h", "int64 sr")
    feeds = list(model.open(tmp_path, "--state", "h_out=h", "--hop", 3))
    assert [(feed["x"][0] * 8).tolist() for feed in feeds] == [[1, 2, 3, 4], [4, 5, 6, 7], [7, 8, 0, 0]] * 2
    assert ["h" in feed for feed in feeds] == [True, False, False] * 2
    assert {feed["sr"].item() for feed in feeds} == {8000}
    assert "--state OUTPUT=h" in model.refusal(tmp_path)


def test_a_preprocessor_gives_rate_and_normalization(tmp_path):
    config = write(tmp_path / "preprocessor_config.json", '{"sampling_rate": 16000, "do_normalize": true}')
    wav(tmp_path / "a.wav", tone(8000) + 0.2, 8000)
    model = Model("float[batch,samples] x", "int32[batch,samples] attention_mask", "int64[batch] lengths")
    (feed,) = model.open(tmp_path, "--preprocessor", config)
    assert_allclose([feed["x"].mean(), feed["x"].std()], [0, 1], atol=1e-4)
    assert feed["attention_mask"].sum() == feed["lengths"].item() == 800


@pytest.mark.parametrize("suffix", ["flac", "mp3", "ogg"])
def test_compressed_formats(tmp_path, suffix):
    sound = tone(16000, seconds=5)
    soundfile.write(path := tmp_path / f"a.{suffix}", sound, 16000)
    (values,) = WHOLE.values(path)
    assert_allclose(values, soundfile.read(path)[0], atol=1e-6)
    assert np.std(values - sound) < 0.02


@pytest.mark.parametrize("place", [lambda level: level << 8, lambda level: level, lambda level: level & 0xFFFFFF])
def test_24_bits_in_a_container_of_32(tmp_path, place):
    path = wav(tmp_path / "a.wav", place(np.rint(tone(16000) * 2**23).astype("<i4")).tobytes(), encoding=1)
    write(path, path.read_bytes().replace(struct.pack("<HH", 4, 32), struct.pack("<HH", 4, 24), 1))
    assert_allclose(WHOLE.values(path)[0], tone(16000), atol=1e-7)


def test_padding_is_masked_and_takes_no_part_in_the_normalization(tmp_path):
    config = write(tmp_path / "p.json", '{"sampling_rate": 16000, "do_normalize": true}')
    path = wav(tmp_path / "a.wav", [0.5, 0, 0.5, 0])
    model = Model("float[1,6] x", "int64[1,6] attention_mask", "bool[1,6] key_padding_mask", "int64[1] length")
    (feed,) = model.open(path, "--preprocessor", config)
    assert_allclose(feed["x"], [[1, -1, 1, -1, 0, 0]], atol=1e-5)
    assert feed["attention_mask"].tolist() == (~feed["key_padding_mask"]).tolist() == [[1, 1, 1, 1, 0, 0]]
    assert feed["length"].tolist() == [4]


def test_whisper_features(tmp_path):
    settings = {"feature_extractor_type": "WhisperFeatureExtractor", "sampling_rate": 16000, "chunk_length": 1}
    flags = "--preprocessor", write(tmp_path / "p.json", json.dumps(settings))
    path = wav(tmp_path / "a.wav", tone(16000, seconds=0.5) + tone(16000, 3000, 0.5) / 10)
    (feed,) = Model("float[batch,bands,frames] x", "int64[batch,frames] attention_mask").open(path, *flags)
    assert (feed["x"].shape, feed["attention_mask"].sum()) == ((1, 80, 100), 50)
    # What transformers' WhisperFeatureExtractor gives at these places.
    assert_allclose(
        feed["x"][0, [0, 11, 53, 53, 40], [0, 20, 20, 50, 99]], [0.98603, 1.4382, -0.5618, 0.42378, -0.5618], atol=1e-4
    )
    assert "gives 80 mel bands" in Model("float[batch,128,100] x").refusal(path, *flags)


def test_refusals(tmp_path):
    path = wav(tmp_path / "a.wav", tone(16000))
    wav(tmp_path / "b.wav", tone(8000), 8000)
    assert "--sample-rate" in WHOLE.refusal(tmp_path)
    assert "--window" in WHOLE.refusal(path, "--hop", 5)
    assert "spectrogram" in Model("float[batch,80,3000] x").refusal(path)
    assert "cut short" in WHOLE.refusal(write(path, path.read_bytes()[:-9]))
    assert "is broken" in WHOLE.refusal(write(path, "ID3"))
    assert "no sound" in WHOLE.refusal(wav(path, b""))
    assert "encoding" in WHOLE.refusal(wav(path, b"1234", encoding=0x55))
    assert "NaN" in WHOLE.refusal(wav(path, [0, np.nan]))
