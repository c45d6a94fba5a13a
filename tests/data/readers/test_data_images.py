import json
import struct
import zlib

import numpy as np
import pytest
from data_support import Model, write
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

SQUARE = Model("float[batch,3,8,8] x")
OPEN = Model("float[batch,3,height,width] x")
PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8))


def planes(image):
    return np.asarray(image, np.float32).transpose(2, 0, 1)[np.newaxis] / 255


@pytest.fixture
def photo(tmp_path):
    PHOTO.save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


def test_formats_and_colour_modes_in_nested_folders(tmp_path):
    grey = Image.new("L", (9, 12), 102)
    modes = {
        "a.JPG": "RGB",
        "b.jpeg": "CMYK",
        "c.png": "RGBA",
        "d.gif": "P",
        "e.bmp": "L",
        "f.webp": "RGB",
        "g.Png": "LA",
    }
    (folder := tmp_path / "été 2024" / "deeper").mkdir(parents=True)
    for name, mode in modes.items():
        grey.convert(mode).save(folder / name)
    Image.fromarray(np.full((9, 9), 102 * 257, np.uint16)).save(tmp_path / "deep.png")
    Image.fromarray(np.full((9, 9), 0.4, np.float32)).save(tmp_path / "float.tiff")
    for stray in (".DS_Store", "._a.JPG", "labels.csv", "a.txt"):
        write(folder / stray, "stray")
    assert_allclose(SQUARE.values(tmp_path), np.full((9, 3, 8, 8), 0.4), atol=0.01)


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    PHOTO.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    assert_allclose(Model("float[1,3,20,30] x").values(tmp_path), planes(PHOTO))


def test_mean_std_and_bgr_are_applied_and_printed(photo):
    model = Model("float[1,3,20,30] x")
    values = model.values(photo, "--mean", "0.1,0.2,0.3", "--std", "0.5", "--bgr")
    assert_allclose(values, ((planes(PHOTO) - np.reshape([0.1, 0.2, 0.3], (3, 1, 1))) / 0.5)[:, ::-1], atol=1e-6)
    assert "mean 0.1,0.2,0.3, std 0.5, BGR" in model.messages
    assert_allclose(model.values(photo, "--pixel-max", 255, "--mean", 128), planes(PHOTO) * 255 - 128, atol=1e-4)


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        ("uint8[batch,20,30,3] x", np.asarray(PHOTO)[np.newaxis]),
        ("float[batch,20,30,3] x", np.asarray(PHOTO)[np.newaxis] / 255),
        ("float[batch,1,20,30] x", np.asarray(PHOTO.convert("L"))[np.newaxis, np.newaxis] / 255),
        ("float[batch,20,30] x", np.asarray(PHOTO.convert("L"))[np.newaxis] / 255),
        ("float[3,20,30] x", planes(PHOTO)[0]),
        ("float[2,3,20,30] x", planes(PHOTO).repeat(2, axis=0)),
        ("float[batch,3,10,width] x", planes(PHOTO.resize((15, 10), Image.BILINEAR))),
        ("float[batch,channels,height,width] x", planes(PHOTO)),
    ],
)
def test_size_and_layout_come_from_the_model(photo, declared, expected):
    assert_allclose(Model(declared).values(photo), expected, atol=1e-6)


def test_resize_modes(photo):
    assert_allclose(SQUARE.values(photo), planes(PHOTO.resize((12, 8), Image.BILINEAR))[..., 2:10])
    assert_allclose(SQUARE.values(photo, "--crop-fraction", 0.8), planes(PHOTO.resize((15, 10), 2))[..., 1:9, 3:11])
    stretched = OPEN.values(photo, "--resize", "stretch", "--interpolation", "bicubic", "--image-size", "6x4")
    assert_allclose(stretched, planes(PHOTO.resize((4, 6), Image.BICUBIC)))
    padded = SQUARE.values(photo, "--resize", "pad")
    assert_allclose(padded[:, :, 1:6], planes(PHOTO.resize((8, 5), Image.BILINEAR)))
    assert_allclose(padded[:, :, [0, 6, 7]], 114 / 255)


def test_a_long_strip_is_cropped_like_any_image(tmp_path):
    strip = PHOTO.resize((400, 4))
    strip.save(tmp_path / "strip.png")
    assert_allclose(SQUARE.values(tmp_path), planes(strip.resize((800, 8), 2))[..., 396:404], atol=0.005)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"size": 8}, planes(PHOTO.resize((8, 8), 2))),
        ({"size": {"height": 6, "width": 4}, "resample": 3}, planes(PHOTO.resize((4, 6), 3))),
        ({"size": 8, "crop_pct": 0.8}, planes(PHOTO.resize((15, 10), 2))[..., 1:9, 3:11]),
        ({"size": {"shortest_edge": 10}, "crop_size": 8}, planes(PHOTO.resize((15, 10), 2))[..., 1:9, 3:11]),
        ({"size": {"height": 10, "width": 10}, "crop_size": 8}, planes(PHOTO.resize((10, 10), 2))[..., 1:9, 1:9]),
        ({"size": {"shortest_edge": 10, "longest_edge": 12}}, planes(PHOTO.resize((12, 8), 2))),
        ({"size": 8, "do_resize": False, "do_rescale": False, "image_mean": 5}, planes(PHOTO) * 255 - 5),
        ({"image_mean": [0.5] * 3, "do_normalize": False, "do_flip_channel_order": True}, planes(PHOTO)[:, ::-1]),
        (
            {"pretrained_cfg": {"input_size": [3, 8, 8], "crop_pct": 0.8, "interpolation": "bicubic", "std": [2]}},
            planes(PHOTO.resize((15, 10), 3))[..., 1:9, 3:11] / 2,
        ),
    ],
)
def test_preprocessor_files(photo, config, expected):
    path = write(photo.with_name("preprocessor_config.json"), "\ufeff" + json.dumps(config))
    assert_allclose(OPEN.values(photo, "--preprocessor", path), expected, atol=1e-4)


def resized(width, height, method=2):
    return planes(PHOTO.resize((width, height), method))


def padded(pixels, rows, columns, mode="constant"):
    return np.pad(pixels, [(0, 0), (0, 0), rows, columns], mode)


PLAIN = {"image_mean": 0, "image_std": 1, "resample": 2}


@pytest.mark.parametrize(
    ("kind", "config", "expected"),
    [
        ("ViT", {"size": 8}, resized(8, 8) * 2 - 1),
        ("DeiT", {**PLAIN, "size": 10, "crop_size": 8}, resized(10, 10)[..., 1:9, 1:9]),
        ("EfficientNet", {"size": 8, "resample": 0}, (resized(8, 8, 0) - 0.5) / 0.25),
        (
            "EfficientNet",
            {**PLAIN, "size": 8, "rescale_factor": 2 / 255, "rescale_offset": True},
            resized(8, 8) * 2 - 1,
        ),
        ("MobileViT", {"size": 10, "crop_size": 8, "image_mean": 0.5}, resized(15, 10, 3)[:, ::-1, 1:9, 3:11]),
        ("CLIP", {**PLAIN, "size": 6, "crop_size": 8}, padded(resized(9, 6)[..., :8], (1, 1), (0, 0))),
        ("Levit", {**PLAIN, "size": 7, "crop_size": 6}, resized(12, 8)[..., 1:7, 3:9]),
        ("DPT", {**PLAIN, "size": 14, "keep_aspect_ratio": True, "ensure_multiple_of": 4}, resized(20, 16)),
        (
            "DPT",
            {**PLAIN, "do_resize": False, "do_pad": True, "size_divisor": 8},
            padded(planes(PHOTO), (2, 2), (1, 1)),
        ),
        ("GLPN", {"size_divisor": 8}, resized(24, 16)),
        ("Swin2SR", {"do_rescale": True, "pad_size": 4}, padded(planes(PHOTO), (0, 4), (0, 2), "symmetric")),
        ("Mask2Former", {**PLAIN, "size": 10, "size_divisor": 4}, resized(16, 12)),
        ("Yolos", {**PLAIN, "size": 35}, resized(48, 32)),
        ("Detr", {**PLAIN, "size": {"max_height": 9, "max_width": 16}}, resized(13, 9)),
        (
            "Sam",
            {**PLAIN, "image_mean": 0.5, "size": {"longest_edge": 16}, "pad_size": {"height": 16, "width": 16}},
            padded(resized(16, 11) - 0.5, (0, 5), (0, 0)),
        ),
    ],
)
def test_the_image_processors_of_transformers(photo, kind, config, expected):
    path = write(photo.with_name("p.json"), json.dumps({"image_processor_type": f"{kind}ImageProcessor", **config}))
    assert_allclose(OPEN.values(photo, "--preprocessor", path), expected, atol=1e-5)


def test_a_detector_gets_a_mask_of_its_padded_batch(photo):
    PHOTO.transpose(Image.Transpose.ROTATE_90).save(photo.with_name("upright.png"))
    path = write(photo.with_name("p.json"), '{"feature_extractor_type": "DetrFeatureExtractor", "size": 4}')
    model = Model("float[batch,3,h,w] x", "int64[batch,h,w] pixel_mask")
    (feed,) = model.open(photo.parent, "--preprocessor", path, "--batch-size", 2)
    wide = np.pad(np.ones((4, 6)), [(0, 2), (0, 0)])
    assert_array_equal(feed["pixel_mask"], [wide, wide.T])
    assert_array_equal(feed["x"].any(axis=1), [wide, wide.T])


def test_conversion_to_rgb_puts_transparent_pixels_on_white(tmp_path):
    Image.new("RGBA", (8, 8), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    path = write(tmp_path / "p.json", '{"size": 8, "do_convert_rgb": true}')
    assert (SQUARE.values(tmp_path, "--preprocessor", path) == 1).all()


def test_flags_and_the_model_win_over_the_preprocessor(photo):
    path = write(photo.with_name("config.json"), '{"size": 16, "image_mean": 0.5}')
    values = SQUARE.values(photo, "--preprocessor", path, "--mean", "0")
    assert "using the model's size" in SQUARE.messages
    assert_allclose(values, planes(PHOTO.resize((8, 8), 2)))


def test_a_pixel_mask_is_supplied(photo):
    (feed,) = Model("float[batch,3,h,w] x", "int64[batch,h,w] pixel_mask").open(photo)
    assert_array_equal(feed["pixel_mask"], np.ones((1, 20, 30), np.int64), strict=True)


@pytest.mark.parametrize(
    ("declared", "flags", "message"),
    [
        ("float[1,3,8,8] x", ["--mean", "123.7,116.3,103.5"], "--pixel-max 255"),
        ("float[1,3,8,8] x", ["--mean", "0.5,0.5"], "3 channels"),
        ("float[1,3,8,8] x", ["--std", "0"], "positive"),
        ("float[1,3,8,8] x", ["--image-size", "9"], "does not fit"),
        ("uint8[1,3,8,8] x", ["--mean", "0.5"], "as they are"),
        ("float[1,3,8,3] x", [], "--layout"),
        ("float[1,7,8,8] x", [], "1, 3 or 4 channels"),
        ("float[1,8] x", [], "holds images"),
    ],
)
def test_settings_that_do_not_suit_the_model(photo, declared, flags, message):
    assert message in Model(declared).refusal(photo, *flags)


def test_a_key_of_another_processor_that_is_switched_off(photo):
    content = '{"image_processor_type": "ViTImageProcessor", "size": 8, "keep_aspect_ratio": false}'
    assert OPEN.values(photo, "--preprocessor", write(photo.with_name("p.json"), content)).shape == (1, 3, 8, 8)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "is not JSON"),
        ('{"hidden_size": 3}', "no image preprocessing"),
        ('{"size": "big"}', "'size' cannot be"),
        ('{"size": 8, "do_thumbnail": true}', "has 'do_thumbnail', which qtool does not know"),
        ('{"size": 8, "size_divisor": 4}', "has 'size_divisor'"),
        ('{"size": 8, "image_processor_type": "Owlv2ImageProcessor"}', "'image_processor_type' Owlv2"),
        ('{"size": 8, "do_pad": true, "pad_size": 4}', "'pad_size'"),
    ],
)
def test_a_bad_preprocessor_file(photo, content, message):
    assert message in OPEN.refusal(photo, "--preprocessor", write(photo.with_name("p.json"), content))


def test_a_large_photo_needs_a_size(tmp_path):
    Image.new("1", (2000, 1500)).save(tmp_path / "large.png")
    assert "--image-size" in OPEN.refusal(tmp_path)


@pytest.mark.parametrize("kept", [0, 20, 500])
def test_a_broken_image_is_named(photo, kept):
    write(photo.with_name("second.png"), photo.read_bytes()[:kept])
    assert "second.png: is a broken image" in SQUARE.refusal(photo.parent)


def test_too_many_pixels_are_refused_from_the_header(photo):
    content = photo.read_bytes()
    header = b"IHDR" + struct.pack(">II", 15000, 15000) + content[24:29]
    write(photo, content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    assert "more pixels than the limit" in SQUARE.refusal(photo)


def test_unreadable_formats_are_not_skipped_silently(photo):
    write(photo.with_name("phone.heic"), "x")
    assert SQUARE.open(photo.parent).count == 1
    assert "skipping 1 other file, such as phone.heic" in SQUARE.messages
