"""The values that `vision.Decode` and `decode` give: modes, depth, orientation and bad metadata."""

import io
import random
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps
from support import frozen

import feedline as fl
from feedline import vision
from feedline.decoding import imagehandler

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")

RGB = np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8)
DEEP = np.random.default_rng(1).integers(0, 65536, (5, 6, 4), np.uint16)
DEPTH = np.uint16([[0, 100, 200, 1000]])
FLOATS = np.float32([[-1.5, 0.001, 0.5, 300.25]])
CLASSES = np.uint8([[0, 1, 2, 255]])
SPECS = {"RGB": "rgb8", "L": "l8", "RGBA": "rgba8", "unchanged": "unchanged"}


def saved(image, kind, **options):
    file = io.BytesIO()
    (Image.fromarray(image) if type(image) is np.ndarray else image).save(file, kind, **options)
    return file.getvalue()


def saved_by_opencv(pixels, extension):
    if pixels.ndim == 3:
        pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
    options = [cv2.IMWRITE_TIFF_COMPRESSION, 1] if extension == ".tif" else []
    return cv2.imencode(extension, pixels, options)[1].tobytes()


def with_palette(indices):
    image = Image.fromarray(indices)
    image.putpalette(np.random.default_rng(2).bytes(768))
    return image


def chunk(name, body, crc=None):
    crc = zlib.crc32(name + body) if crc is None else crc
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", crc)


def deep_png(pixels, colour_type, *chunks):
    header = struct.pack(">IIBBBBB", pixels.shape[1], len(pixels), 16, colour_type, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    parts = chunk(b"IHDR", header), *chunks, chunk(b"IDAT", rows), chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def handled(spec, data, **options):
    return imagehandler(spec, **options)("png", data)


STORED = {
    "16-bit PNG": (saved(DEPTH, "PNG"), DEPTH),
    "16-bit TIFF": (saved(DEPTH, "TIFF"), DEPTH),
    "big-endian TIFF": (saved(DEPTH.astype(">u2"), "TIFF"), DEPTH),
    "16-bit PGM": (b"P5 4 1 65535 " + DEPTH.astype(">u2").tobytes(), DEPTH),
    "PGM up to 1000": (b"P5 4 1 1000 " + DEPTH.astype(">u2").tobytes(), DEPTH),
    "PGM up to 2": (b"P2 3 1 2 0 1 2 ", CLASSES[:, :3]),
    "int32 TIFF": (saved(np.int32([[-5, 70000]]), "TIFF"), np.int32([[-5, 70000]])),
    "float TIFF": (saved(FLOATS, "TIFF"), FLOATS),
    "float64 TIFF": (saved_by_opencv(FLOATS.astype(float), ".tif"), FLOATS.astype(float)),
    "float RGB TIFF": (saved_by_opencv(RGB / np.float32(7), ".tif"), RGB / np.float32(7)),
    "16-bit RGB PNG": (deep_png(DEEP[..., :3], 2), DEEP[..., :3]),
    "16-bit colour key": (deep_png(DEEP[..., :3], 2, chunk(b"tRNS", bytes(6))), DEEP[..., :3]),
    "16-bit RGBA PNG": (deep_png(DEEP, 6), DEEP),
    "16-bit grey and alpha": (deep_png(DEEP[..., :2], 4), DEEP[..., :2]),
    "16-bit RGB TIFF": (saved_by_opencv(DEEP[..., :3], ".tif"), DEEP[..., :3]),
    "16-bit PPM": (b"P6 6 5 65535 " + DEEP[..., :3].astype(">u2").tobytes(), DEEP[..., :3]),
    "palette PNG": (saved(with_palette(CLASSES), "PNG", transparency=0), CLASSES),
    "2-bit palette": (saved(with_palette(CLASSES[:, :3]), "PNG", bits=2), CLASSES[:, :3]),
    "palette GIF": (saved(with_palette(CLASSES), "GIF", optimize=False), CLASSES),
    "palette BMP": (saved(with_palette(CLASSES), "BMP"), CLASSES),
    "1-bit PNG": (saved(CLASSES > 1, "PNG"), np.uint8([[0, 0, 1, 1]])),
    "RGB PNG": (saved(RGB, "PNG"), RGB),
}


@pytest.mark.parametrize("name", STORED)
def test_unchanged_gives_what_was_stored(name):
    data, stored = STORED[name]
    for image in (vision.Decode(mode="unchanged")(data), handled("unchanged", data)):
        assert (image.dtype, image.tolist()) == (stored.dtype, stored.tolist())
        assert image.flags.writeable
        assert image.flags.c_contiguous


@pytest.mark.parametrize("name", [name for name in STORED if "16-bit" in name or "float" in name])
def test_float_specs_keep_the_precision(name):
    data, stored = STORED[name]
    pixels = np.atleast_3d(stored / (65535 if stored.dtype == np.uint16 else 1))
    channels = pixels.shape[2]
    rgb = pixels[..., [0, 0, 0] if channels < 3 else [0, 1, 2]]
    alpha = pixels[..., -1] if channels in (2, 4) else np.ones(stored.shape[:2])
    expected = {"rgb": rgb, "chw": rgb.transpose(2, 0, 1), "rgba": np.dstack([rgb, alpha])}
    for spec, values in (expected | {"l": rgb @ [0.299, 0.587, 0.114]}).items():
        np.testing.assert_allclose(handled(spec, data), np.float32(values), 1e-6, strict=True)


def test_eight_bit_modes_convert_as_before():
    assert vision.Decode()(STORED["16-bit PNG"][0])[..., 0].tolist() == [[0, 0, 0, 3]]
    data = STORED["palette PNG"][0]
    colours = np.asarray(Image.open(io.BytesIO(data)).convert("RGBA"))
    assert frozen(vision.Decode(mode="RGBA")(data)) == frozen(colours)
    assert frozen(vision.Decode()(data)) == frozen(colours[..., :3].copy())
    with pytest.raises(fl.DataError, match='mode="unchanged"'):
        vision.Decode()(STORED["float RGB TIFF"][0])


@pytest.mark.parametrize("name", ["float RGB TIFF", "16-bit RGB PNG", "16-bit PPM", "16-bit TIFF"])
def test_a_deep_file_that_is_cut_short_is_refused(name):
    data = STORED[name][0]
    with pytest.raises(fl.DataError):
        vision.Decode(mode="unchanged")(data[: len(data) // 2])


@pytest.mark.parametrize("mode", SPECS)
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_both_decoders_turn_every_mode_upright(kind, mode):
    for orientation in range(10):
        data = saved(RGB, kind, exif=exif(orientation))
        stored = Image.open(io.BytesIO(data))
        for turns, image in ((True, ImageOps.exif_transpose(stored)), (False, stored)):
            expected = frozen(np.asarray(image if mode == "unchanged" else image.convert(mode)))
            assert frozen(vision.Decode(None, turns, mode)(data)) == expected
            assert frozen(handled(SPECS[mode], data, apply_exif_orientation=turns)) == expected


def test_deep_images_are_turned_too():
    data = deep_png(DEEP, 6, chunk(b"eXIf", exif(6)[6:]))
    assert (handled("unchanged", data) == np.rot90(DEEP, -1)).all()
    assert handled("chw", data, apply_exif_orientation=True).shape == (3, 6, 5)


def test_a_turned_pillow_image_is_not_turned_again():
    image = handled("pil", saved(RGB, "JPEG", exif=exif(6)), apply_exif_orientation=True)
    assert ImageOps.exif_transpose(image).size == image.size == (16, 24)


@pytest.mark.parametrize("mode", SPECS)
def test_every_mode_has_the_same_reduced_size(mode):
    data = saved(Image.new("RGB", (203, 101)), "JPEG")
    sizes = [vision.Decode(size, mode=mode)(data).shape[:2] for size in (12, 13, 50, 51)]
    assert sizes == [(13, 26), (26, 51), (51, 102), (101, 203)]


def test_a_fused_crop_keeps_the_mode():
    pipe = fl.source([saved(RGB, "JPEG")]).map(vision.Decode(mode="L"))
    (batch,) = pipe.map(vision.RandomResizedCrop(8)).batch(1).collate()
    assert batch.shape == (1, 8, 8)


def test_a_wrong_mode_is_refused():
    with pytest.raises(fl.ArgumentError, match="'unchanged'"):
        vision.Decode(mode="rgb")
    with pytest.raises(fl.ArgumentError, match=r"Decode\(mode='L'\)"):
        vision.Decode("L")


def segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def assert_same_pixels(data, sound):
    for mode, spec in SPECS.items():
        expected = frozen(vision.Decode(mode=mode)(sound))
        assert frozen(vision.Decode(mode=mode)(data)) == expected
        assert frozen(handled(spec, data, apply_exif_orientation=True)) == expected


BAD_CHUNKS = {
    "EXIF": chunk(b"eXIf", b"not a TIFF header"),
    "EXIF's checksum": chunk(b"eXIf", exif(1)[6:], crc=0),
    "EXIF as text": chunk(b"tEXt", b"Raw profile type exif\0\n\n\nno hex"),
    "text's checksum": chunk(b"tEXt", b"a\0b", crc=0),
    "long text": chunk(b"zTXt", b"a\0\0" + zlib.compress(bytes(2 << 20))),
    "profile": chunk(b"iCCP", b"a\0\x07b"),
    "resolution": chunk(b"pHYs", b"\0"),
    "gamma": chunk(b"gAMA", b""),
    "animation": chunk(b"acTL", b"\0"),
}


@pytest.mark.parametrize("name", BAD_CHUNKS)
@pytest.mark.parametrize("at", [33, -12], ids=["before the pixels", "after them"])
def test_bad_metadata_costs_no_png(name, at):
    turned = {} if "EXIF" in name else {"exif": exif(6)}
    for sound in (saved(with_palette(CLASSES), "PNG", transparency=1, **turned), deep_png(DEEP, 6)):
        assert_same_pixels(sound[:at] + BAD_CHUNKS[name] + sound[at:], sound)


@pytest.mark.parametrize(
    "bad",
    [
        segment(0xE0, b"JFIF\0"),
        segment(0xE2, b"ICC_PROFILE\0"),
        segment(0xE2, b"MPF\0II*\0\xff\xff\xff\xff"),
        segment(0xED, b"Photoshop 3.0\x008BIM\x04\x04"),
        segment(0xEE, b"Adobe"),
    ],
    ids=["JFIF", "profile", "MPF", "Photoshop", "Adobe"],
)
@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_bad_metadata_costs_no_jpeg(bad, mode):
    sound = saved(Image.fromarray(RGB).convert(mode), "JPEG", exif=exif(6))
    assert_same_pixels(sound[:2] + bad + sound[2:], sound)


@pytest.mark.parametrize("tag", [282, 296, 700, 34665, 34675, 34853])
@pytest.mark.parametrize("kind", [2, 4, 5, 12], ids=["text", "integer", "fraction", "float"])
def test_bad_metadata_costs_no_tiff(tag, kind):
    sound = saved(RGB, "TIFF", tiffinfo={40000: 7})
    entry = struct.pack("<HHII", 40000, 3, 1, 7)
    assert entry in sound
    for value in (9, 0xFFFFFF):
        assert_same_pixels(sound.replace(entry, struct.pack("<HHII", tag, kind, 1, value)), sound)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_no_damage_to_exif_costs_an_image(kind):
    rng, tags = random.Random(0), Image.Exif()
    tags.update({0x0112: 3, 0x010F: "maker", 0x011A: 72.0, 0x0128: 2, 0x8769: {0x9003: "2020"}})
    for _ in range(60):
        damaged = bytearray(tags.tobytes())
        for _ in range(3):
            damaged[rng.randrange(6, len(damaged))] = rng.randrange(256)
        data = saved(RGB, kind, exif=bytes(damaged))
        assert vision.Decode()(data).size == handled("unchanged", data).size == RGB.size


def test_decode_takes_the_vision_decoder_as_a_handler():
    photo, mask = saved(RGB, "JPEG", exif=exif(6)), STORED["palette PNG"][0]
    samples = fl.source([{"jpg": photo, "seg.png": mask}])
    (sample,) = samples.decode({"seg.png": vision.Decode(mode="unchanged")}, vision.Decode())
    assert frozen(sample) == frozen({"jpg": vision.Decode()(photo), "seg.png": CLASSES})
    empty = fl.source([("a.jpg", b"")])
    for handler in {"jpg": vision.Decode()}, vision.Decode():
        with pytest.raises(fl.SampleError, match=r"a\.jpg .* is empty"):
            list(empty.decode(handler))


GEOMETRY = [
    vision.Resize(8),
    vision.CenterCrop((20, 7)),
    vision.RandomCrop((6, 9), padding=2),
    vision.RandomResizedCrop((6, 9)),
    vision.RandomHorizontalFlip(1),
]
JITTERS = [vision.ColorJitter(**{name: 0.4}) for name in ("brightness", "contrast", "saturation")]
JITTERS += [vision.ColorJitter(hue=(-0.25, -0.25)), vision.ColorJitter(hue=(0.5, 0.5))]


def transformed(handlers, *steps):
    pipe = fl.source([{"png": saved(RGB, "PNG")}] * 3).decode(*handlers)
    for step in steps:
        pipe = pipe.map(step, input_col="png")
    return np.stack([sample["png"] for sample in fl.Loader(pipe, workers=0, seed=0)])


@pytest.mark.parametrize("transform", GEOMETRY + JITTERS, ids=repr)
def test_transforms_take_the_default_of_decode_and_keep_its_layout(transform):
    expected = transformed([vision.Decode()], transform, vision.ToTensor())
    # The bytes were rounded on the way, and their hue most of all.
    np.testing.assert_allclose(transformed([], transform), expected, atol=0.04, strict=True)
    found = transformed([imagehandler("chwrgb8")], transform)
    np.testing.assert_allclose(found / np.float32(255), expected, atol=1e-6, strict=True)


@pytest.mark.parametrize("spec", ["chw", "chwrgb8"])
def test_to_tensor_leaves_channels_first(spec):
    expected = transformed([vision.Decode()], vision.ToTensor())
    found = transformed([imagehandler(spec)], vision.ToTensor())
    np.testing.assert_allclose(found, expected, atol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("transform", "image", "remedy"),
    [
        (vision.ColorJitter(0.1), np.ones((2, 3, 8, 8)), "is a batch"),
        (vision.Resize(4), np.ones(8), "input_col"),
        (vision.Resize(4), np.ones((8, 8), np.int32), '"nearest"'),
        (vision.ColorJitter(0.1), DEPTH, 'Decode it as "RGB"'),
        (vision.ColorJitter(0.1), FLOATS, "from -1.5 to 300.25"),
        (vision.images.as_image, np.ones((3, 8, 8)), r"vision\.Decode\(\) as a handler"),
    ],
)
def test_a_refusal_blames_nothing_that_may_not_be_there(transform, image, remedy):
    with pytest.raises((TypeError, ValueError), match=remedy) as caught:
        transform(image)
    assert "ToTensor" not in str(caught.value)
