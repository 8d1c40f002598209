"""`decode` on compressed members, and on lists in JSON."""

import gzip
import io

import numpy as np
import pytest
from compressors import COMPRESSORS
from PIL import Image

import feedline as fl
from feedline import decoding


def decoded(sample, *handlers):
    (value,) = fl.source([sample]).decode(*handlers)
    return value


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_members_are_decoded_under_their_own_names(suffix):
    pack = COMPRESSORS[suffix]
    sample = {f"json.{suffix}": pack(b'{"a": 1}'), f"TXT.{suffix.upper()}": pack("é".encode())}
    assert decoded(sample) == dict(zip(sample, [{"a": 1}, "é"], strict=True))
    with pytest.raises(fl.SampleError, match=rf"a\.txt\.{suffix} can't be decoded.*cut short"):
        decoded((f"a.txt.{suffix}", pack(b"text")[:-2]))


def test_handlers_see_the_packed_member_first():
    data = gzip.compress(b"x")
    assert decoded({"txt.gz": data}, {"gz": len}, decoding.basichandlers) == {"txt.gz": len(data)}
    assert decoded({"md.gz": data}, lambda key, data: data if key == "md" else None) == {
        "md.gz": b"x"
    }


def test_what_no_handler_takes_stays_packed():
    data = gzip.compress(b"x")[:-2]
    assert decoded({"nii.gz": data}) == {"nii.gz": data}


def test_a_photograph_is_turned_upright():
    tags = Image.Exif()
    tags[0x0112] = 6
    Image.new("RGB", (40, 20)).save(file := io.BytesIO(), "JPEG", exif=tags)
    assert decoded({"jpg": file.getvalue()})["jpg"].shape == (3, 40, 20)
    stored = fl.decoding.imagehandler("rgb8", apply_exif_orientation=False)
    assert decoded({"jpg": file.getvalue()}, stored)["jpg"].shape == (20, 40, 3)


@pytest.mark.parametrize("name", ["jpg", "cls", "json", "npy", "json.gz", "txt.gz", "txt.zst"])
def test_an_empty_file_is_a_bad_sample_unless_it_is_plain_text(name):
    assert decoded({"txt": b"", "txt.gz": gzip.compress(b"")}) == {"txt": "", "txt.gz": ""}
    with pytest.raises(fl.SampleError, match=f"sample.{name} can't be decoded"):
        decoded({name: b""})


def test_the_unpacked_size_has_a_limit(monkeypatch):
    monkeypatch.setattr("feedline.ops.decode.LARGEST_UNPACKED", 1000)
    assert decoded({"txt.gz": gzip.compress(b"x" * 1000)}) == {"txt.gz": "x" * 1000}
    with pytest.raises(fl.SampleError, match=r"sample\.txt\.gz .* over the limit"):
        decoded({"txt.gz": gzip.compress(b"x" * 1001)})


@pytest.mark.parametrize(
    "array",
    [
        np.array(1.5),
        np.zeros((0, 3), bool),
        np.arange(6, dtype=">i4").reshape(2, 3),
        np.asfortranarray(np.arange(6, dtype=np.complex64).reshape(2, 3)),
        np.array(["a", "bc"]),
        np.ones(2, [("x", "u1"), ("y", "f4", 2)]),
    ],
)
@pytest.mark.parametrize("version", [(1, 0), (2, 0)])
def test_arrays_are_what_numpy_loads(array, version):
    def facts(a):
        return type(a), a.dtype, a.shape, a.tobytes(), a.flags.f_contiguous, a.flags.writeable

    np.lib.format.write_array(file := io.BytesIO(), array, version)
    data = file.getvalue()
    assert facts(decoded({"npy": data})["npy"]) == facts(np.load(io.BytesIO(data)))
    for size in (9, 40, len(data) - 1):
        with pytest.raises(fl.SampleError, match=r"sample\.npy can't be decoded"):
            decoded({"npy": data[:size]})


def test_lists_in_json_stack_by_row():
    samples = [{"json": b'{"boxes": [[1, 2], [3, 4]]}'}, {"json": b'{"boxes": [[5, 6], [7, 8]]}'}]
    (batch,) = fl.source(samples).decode().batch(2).collate()
    assert batch["json"]["boxes"].tolist() == [[[1, 2], [3, 4]], [[5, 6], [7, 8]]]
