"""`Encode` writes ordinary JPEGs, and a crop decodes only its area of a file with restarts."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline import datasets
from feedline.vision import CenterCrop, Decode, Encode, RandomCrop, RandomResizedCrop, Resize, jpeg

SAMPLINGS = [getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{n}") for n in (444, 422, 440, 420, 411)]


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def smooth(height, width):
    return cv2.resize(noise(3, 4, 3), (width, height), interpolation=cv2.INTER_CUBIC)


def by_opencv(pixels, interval, sampling=SAMPLINGS[3]):
    options = cv2.IMWRITE_JPEG_RST_INTERVAL, interval, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, sampling
    return bytes(cv2.imencode(".jpg", pixels, options)[1])


def by_pillow(pixels, orientation=None, endian=">", **options):
    file, exif = io.BytesIO(), Image.Exif()
    if orientation:
        exif.endian, exif[0x0112] = endian, orientation
        options["exif"] = exif.tobytes()
    Image.fromarray(pixels).save(file, "JPEG", **options)
    return file.getvalue()


def any_box(rng, height, width):
    top, left = int(rng.integers(height)), int(rng.integers(width))
    return top, left, int(rng.integers(height - top)) + 1, int(rng.integers(width - left)) + 1


def outcomes(pipe, monkeypatch):
    """The images and errors of an epoch, without the optimizer and with it."""
    for switch in "01":
        monkeypatch.setenv("FEEDLINE_OPTIMIZE", switch)
        with fl.Loader(pipe, workers=0, seed=0, on_error="skip", max_errors=None) as loader:
            yield (
                [(x.shape, x.tobytes(), x.flags.c_contiguous) for x in loader],
                repr(loader.errors),
            )


@pytest.fixture
def decoded_sizes(monkeypatch):
    sizes, decode = [], cv2.imdecode
    monkeypatch.setattr(cv2, "imdecode", lambda *a: sizes.append((x := decode(*a)).shape[:2]) or x)
    return sizes


@pytest.mark.parametrize("pixels", [smooth(75, 101), smooth(75, 101)[..., 0]], ids=["RGB", "grey"])
def test_another_decoder_reads_the_file(pixels):
    read = np.asarray(Image.open(io.BytesIO(Encode()(pixels))))
    assert read.shape == pixels.shape and np.abs(read - pixels.astype(int)).mean() < 3
    assert len(Encode(30)(pixels)) < len(Encode()(pixels)) < len(Encode(100)(pixels))


@pytest.mark.parametrize(
    ("size", "expected"),
    [((60, 100), (30, 50)), ((100, 60), (50, 30)), ((20, 50), (20, 50)), ((1, 400), (1, 50))],
)
def test_max_size_bounds_the_longer_side(size, expected):
    pixels = smooth(*size)
    assert Encode(max_size=50)(pixels) == Encode()(Resize(expected)(pixels))


@pytest.mark.parametrize("options", [{"quality": 0}, {"quality": 101}, {"max_size": 0}])
def test_bad_arguments_are_refused(options):
    with pytest.raises(fl.ArgumentError, match=f"Encode: {next(iter(options))}"):
        Encode(**options)


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (np.zeros((9, 9, 3), np.float32), TypeError, "before ToTensor"),
        (noise(9, 9, 4), TypeError, "RGB or grey"),
        (b"a file", TypeError, "Put vision.Decode"),
        (noise(1, 70_000), fl.DataError, "Pass max_size"),
    ],
    ids=["floats", "alpha", "bytes", "too wide"],
)
def test_what_no_jpeg_holds_is_refused(value, error, message):
    with pytest.raises(error, match=message):
        Encode()(value)


def test_shrinking_refuses_to_leave_a_mask_behind():
    sample = smooth(40, 60), np.zeros((40, 60), np.int64)
    assert Encode().apply(sample)[1] is sample[1]
    with pytest.raises(fl.FeedlineError, match="no longer fits"):
        Encode(max_size=20).apply(sample)


@pytest.mark.parametrize("sampling", [*SAMPLINGS, None], ids=lambda n: f"{n:x}" if n else "grey")
def test_an_area_has_the_pixels_of_the_whole_image(sampling, capfd):
    rng, cut = np.random.default_rng(0), 0
    for width in range(1, 70):
        height, interval = int(rng.integers(1, 70)), int(rng.choice([0, 1, 1, 1, 2, 3]))
        pixels = noise(height, width, 3 if sampling else 1, seed=width)
        data = by_opencv(pixels, interval, sampling or SAMPLINGS[3])
        whole, areas = Decode()(data), jpeg.areas_of(data)
        corner = height - 1, width - 1, 1, 1
        for box in [
            corner,
            (0, 0, height, width),
            *(any_box(rng, height, width) for _ in range(6)),
        ]:
            part, (top, left, rows, columns) = areas and areas.decoded(box), box
            assert part is not None or interval != 1
            if part is not None:
                cut += interval > 1
                assert np.array_equal(part, whole[top : top + rows, left : left + columns])
    assert cut and not capfd.readouterr().err  # libjpeg would print its complaints


CROPS = {
    "resized": RandomResizedCrop(12),
    "random": RandomCrop((20, 30)),
    "padded": RandomCrop(20, padding=3, padding_mode="reflect"),
    "padded if needed": RandomCrop(48, pad_if_needed=True),
    "too large for some": RandomCrop(48),
    "middle": CenterCrop((21, 18)),
    "middle of a smaller image": CenterCrop(48),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CROPS)
def test_a_crop_is_the_same_without_the_optimizer(name, monkeypatch):
    files = []
    for pixels in noise(37, 83, 3), noise(64, 64, 3), noise(70, 49):
        files += [Encode()(pixels), by_pillow(pixels), by_pillow(pixels, restart_marker_rows=1)]
        files += [by_pillow(pixels, restart_marker_blocks=n) for n in (2, 5, 999)]
        files += [by_pillow(pixels, restart_marker_blocks=1, progressive=True)]
        files += [by_pillow(pixels, n, e, restart_marker_blocks=1) for n in (1, 3, 6) for e in "<>"]
    plain, optimized = outcomes(fl.source(files).map(Decode()).map(CROPS[name]), monkeypatch)
    assert plain == optimized and len(plain[0]) >= len(files) * 2 // 3


@pytest.mark.parametrize(
    "crop", [CenterCrop(20), RandomCrop(20), RandomResizedCrop(8, (0.01, 0.01))]
)
def test_a_crop_decodes_only_its_area(crop, decoded_sizes, monkeypatch):
    monkeypatch.setenv("FEEDLINE_OPTIMIZE", "1")
    pixels = noise(200, 200, 3)
    files = [Encode()(pixels), by_pillow(pixels, 1, restart_marker_blocks=1)]
    assert len(list(fl.source(files * 4).map(Decode()).map(crop))) == len(decoded_sizes) == 8
    assert np.max(decoded_sizes) <= 48


@pytest.mark.slow
def test_a_cut_file_is_a_bad_sample(monkeypatch):
    data = Encode()(noise(48, 48, 3))
    files = [data[:length] for length in (*range(0, len(data), 97), len(data) - 2, len(data) - 1)]
    plain, optimized = outcomes(
        fl.source([data, *files]).map(Decode()).map(CenterCrop(4)), monkeypatch
    )
    assert plain == optimized and len(plain[0]) == 1 and "map(Decode)" in plain[1]


@pytest.mark.slow
def test_a_damaged_file_is_the_same_without_the_optimizer(monkeypatch):
    rng, data, files = np.random.default_rng(0), Encode()(smooth(70, 90)), []
    for at in range(2, len(data)):
        for new in (b"", b"\0", b"\xff", b"\xff\xd3", rng.bytes(1)):
            files.append(data[:at] + new + data[at + 1 :])
    # A damaged size would only make the test slow.
    files = [f for f in files if not (h := jpeg.opencv_header(f)) or h.height * h.width < 10**5]
    pipe = fl.source(files[::3]).map(Decode()).map(RandomResizedCrop(8))
    plain, optimized = outcomes(pipe, monkeypatch)
    assert plain == optimized and 0 < len(plain[0]) < len(files[::3])


@pytest.mark.slow
def test_a_saved_folder_is_cropped_in_place(tmp_path, decoded_sizes, monkeypatch):
    monkeypatch.setenv("FEEDLINE_OPTIMIZE", "1")
    for name in "ab":
        (tmp_path / "photos" / name).mkdir(parents=True)
        Image.fromarray(smooth(160, 160)).save(tmp_path / "photos" / name / "0.png")
    photos = datasets.ImageFolder(tmp_path / "photos").map(Decode()).map(Encode())
    saved = photos.save(tmp_path / "saved", workers=0)
    ((images, labels),) = saved.map(Decode()).map(CenterCrop(20)).batch(2).collate()
    assert decoded_sizes == [(32, 32)] * 2 and labels.tolist() == [0, 1]
    assert np.array_equal(images[0], CenterCrop(20)(Decode()(saved[0].data)))
