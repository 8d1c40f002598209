"""Every format of Pillow's, and Hugging Face's {"bytes", "path"} files in every decoder."""

import io
import subprocess

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from PIL import Image
from support import frozen
from video_files import file_of

import feedline as fl
from feedline import audio, datasets, decoding, video, vision

PIXELS = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)


def picture(kind, mode="RGB", **options):
    Image.fromarray(PIXELS).convert(mode).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def sound():
    soundfile.write(file := io.BytesIO(), np.linspace(-1, 1, 800), 8000, format="WAV")
    return file.getvalue()


def struct(data, path=None):
    return {"bytes": data, "path": path}


@pytest.mark.parametrize(
    ("kind", "mode", "suffix"),
    [
        ("TGA", "RGB", "tga"),
        ("TGA", "P", "TGA"),
        ("PCX", "L", "pcx"),
        ("DDS", "RGBA", "dds"),
        ("DIB", "RGB", "dib"),
        ("ICO", "RGBA", "ico"),
        ("SGI", "RGB", "rgb"),
        ("XBM", "1", "xbm"),
        ("BLP", "P", "blp"),
    ],
)
def test_what_pillow_reads_is_read_in_every_way(kind, mode, suffix, tmp_path):
    data = picture(kind, mode)
    expected = np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
    (tmp_path / "cat").mkdir()
    (tmp_path / f"cat/a.{suffix}").write_bytes(data)
    (tmp_path / "cat/features.h5").touch()
    (tmp_path / "folder.ico").touch()
    ((image, _),) = datasets.ImageFolder(tmp_path).map(vision.Decode())
    np.testing.assert_array_equal(image, expected, strict=True)
    for handler in vision.Decode(), decoding.imagehandler("rgb8"):
        (sample,) = fl.source([{suffix: data}]).decode(handler)
        np.testing.assert_array_equal(sample[suffix], expected, strict=True)
    with pytest.raises(fl.DataError, match="Replace or remove"):
        vision.Decode()(data[: len(data) // 2])


def test_other_data_with_an_extension_of_pillows_stays_bytes():
    sample = {"pcd": b"# .PCD v0.7\n", "rgb": bytes(range(48)), "h5": b"\x89HDF\r\n\x1a\n"}
    assert list(fl.source([sample]).decode()) == [sample]


@pytest.mark.parametrize("handlers", [(), (vision.Decode(),)])
def test_no_image_starts_a_program(handlers, monkeypatch):
    data, started = picture("EPS"), []

    def start(command, **options):
        started.append(command)
        raise OSError

    monkeypatch.setattr(subprocess, "Popen", start)
    with pytest.raises(fl.SampleError, match=r"a\.jpg can't be decoded"):
        list(fl.source([("a.jpg", data)]).decode(*handlers))
    assert started == []


@pytest.fixture(params=["a.JPG", "a.wav", "a.mp4"])
def medium(request):
    """A file's name and bytes, and its decoder."""
    return request.param, *{
        "a.JPG": lambda: (picture("JPEG"), vision.Decode()),
        "a.wav": lambda: (sound(), audio.Decode(8000)),
        "a.mp4": lambda: (file_of(), video.Clip(2, random=False)),
    }[request.param]()


def test_a_struct_is_decoded_wherever_it_stands(medium):
    name, data, decoder = medium
    value = decoder(data)
    everything = vision.Decode(), audio.Decode(8000), video.Clip(2, random=False)
    for path in name, None, "0f3a", f"zip://{name}::https://host/all.zip":
        for shape in (
            lambda x: x,
            lambda x: (x, 7),
            lambda x: [x, x],
            lambda x: ([x, x], 7),
            lambda x: {"data": x, "label": 7},
            lambda x: {"data": [x, x, x]},
            lambda x: {"data": []},
        ):
            samples = fl.source([shape(struct(data, path))])
            for pipe in samples.map(decoder), samples.decode(*everything):
                assert frozen(list(pipe)) == frozen([shape(value)])


@pytest.mark.parametrize("source", [datasets.Parquet, datasets.Arrow])
def test_columns_of_structs_are_decoded(medium, source, tmp_path):
    name, data, decoder = medium
    file, value, path = struct(data, name), decoder(data), tmp_path / "table"
    table = pa.table({"one": [file, file], "some": [[file, file], []]})
    if source is datasets.Parquet:
        pq.write_table(table, path)
    else:
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table)
    rows, expected = source(path), [{"one": value, "some": [value] * n} for n in (2, 0)]
    for pipe in (
        rows.map(decoder, input_col="one").map(decoder, input_col="some"),
        rows.map(decoder, input_col=["one", "some"]),
        rows.decode(decoder),
    ):
        assert frozen(list(pipe)) == frozen(expected)


@pytest.mark.slow
def test_a_hugging_face_data_set_that_doesnt_decode():
    hub = pytest.importorskip("datasets")
    features = hub.Features({"image": hub.Image(decode=False)})
    rows = fl.source(hub.Dataset.from_dict({"image": [struct(picture("PNG"))]}, features))
    for pipe in rows.map(vision.Decode(), input_col="image"), rows.decode(vision.Decode()):
        assert frozen(list(pipe)) == frozen([{"image": PIXELS}])


@pytest.mark.parametrize("shape", [lambda x: x, lambda x: (x, 7), lambda x: [x]])
def test_a_crop_after_decode_is_the_same_for_a_struct(shape):
    def cropped(file):
        pipe = fl.source([shape(file)] * 4).map(vision.Decode()).map(vision.RandomResizedCrop(8))
        return frozen(list(fl.Loader(pipe, workers=0, seed=1)))

    assert cropped(struct(picture("JPEG"))) == cropped(picture("JPEG"))


def test_a_path_in_the_data_is_not_read_or_skipped(medium, tmp_path):
    name, data, decoder = medium
    (tmp_path / name).write_bytes(data)
    rows = fl.source([{"file": struct(None, str(tmp_path / name))}])
    for pipe in rows.map(decoder, input_col="file"), rows.decode(decoder):
        with pytest.raises(fl.SampleError, match=r"only a path.*read_bytes"):
            list(fl.Loader(pipe, workers=0, on_error="skip"))


def test_a_struct_that_no_handler_takes_stays_and_a_damaged_one_is_bad():
    row = {"a": struct(sound(), "a.wav"), "b": struct(None, "b.wav"), "c": struct(b"?"), "d": None}
    assert list(fl.source([row]).decode()) == [row]
    with pytest.raises(fl.SampleError, match=r"sample\.image can't be decoded"):
        list(fl.source([{"image": struct(picture("PNG")[:200])}]).decode())


def test_a_cut_video_without_a_path_is_bad():
    with pytest.raises(fl.SampleError, match="cut short"):
        list(fl.source([{"video": struct(file_of()[:600])}]).decode(video.Clip(1)))


def test_an_original_beside_its_converted_copy_is_no_second_sample(tmp_path):
    (tmp_path / "cat").mkdir()
    for name in "a.TGA", "a.psd", "a.png", "b.tga", "b.heic", "c.jpg", "c.png":
        (tmp_path / "cat" / name).write_text(name)
    found = [data for data, _ in datasets.ImageFolder(tmp_path)]
    assert found == [b"a.png", b"b.tga", b"c.jpg", b"c.png"]


@pytest.mark.parametrize("version", ["1_0", "2_0"])
@pytest.mark.parametrize("dtype", ["<f4", "<U8", [("a", "<i8")]])
def test_an_array_may_take_no_more_than_its_file_holds(version, dtype):
    header = {"descr": dtype, "fortran_order": False, "shape": (1 << 20, 1 << 20)}
    getattr(np.lib.format, f"write_array_header_{version}")(file := io.BytesIO(), header)
    with pytest.raises(fl.SampleError, match="the limit is the 64 that it holds"):
        list(fl.source([{"npy": file.getvalue() + bytes(64)}]).decode())


def test_a_row_with_a_path_and_a_size_is_no_struct():
    rows = [{"path": "a.jpg", "bytes": 1234}, {"file": {"path": "a.jpg", "bytes": 1234}}]
    assert list(fl.source(rows).decode()) == rows
