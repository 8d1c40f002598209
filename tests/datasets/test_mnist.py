import gzip
import pickle
import struct
import tracemalloc

import numpy as np
import pytest

from feedline.columns.deferred import evaluated
from feedline.datasets import MNIST
from feedline.datasets.arrays.array_files import read_idx, write_idx
from feedline.errors import ArgumentError, DataError
from feedline.example import Example

IMAGES = np.arange(8 * 4 * 8).astype(np.uint8).reshape(8, 4, 8)
LABELS = np.arange(8, dtype=np.uint8)[::-1]
IMAGE_NAME, LABEL_NAME = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


def header(code, *shape):
    return bytes([0, 0, code, len(shape)]) + struct.pack(f">{len(shape)}I", *shape)


def write_mnist(folder, images=IMAGES, labels=LABELS, prefix="train", dash="-", suffix=""):
    folder.mkdir(parents=True, exist_ok=True)
    write_idx(folder / f"{prefix}-images{dash}idx3-ubyte{suffix}", images)
    write_idx(folder / f"{prefix}-labels{dash}idx1-ubyte{suffix}", labels)
    return folder


def refusal(read, path):
    with pytest.raises(DataError) as caught:
        read(path)
    assert str(path) in str(caught.value)
    return str(caught.value)


class TestIdxFormat:
    @pytest.mark.parametrize(
        ("code", "letter"), [(8, "B"), (9, "b"), (11, "h"), (12, "i"), (13, "f"), (14, "d")]
    )
    def test_bytes_of_each_element_type(self, tmp_path, code, letter):
        path, array = tmp_path / "file", np.array([[1, 2, 3], [4, 5, 127]], letter)
        write_idx(path, np.asfortranarray(array))
        assert path.read_bytes() == header(code, 2, 3) + struct.pack(f">6{letter}", *array.flat)
        np.testing.assert_array_equal(read_idx(path), array, strict=True)

    @pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (700, 1000)])
    @pytest.mark.parametrize("name", ["file", "file.gz"])
    def test_round_trip(self, tmp_path, name, shape):
        array = np.random.default_rng(0).integers(-9, 9, shape, np.int16)
        write_idx(tmp_path / name, array)
        result = read_idx(tmp_path / name)
        np.testing.assert_array_equal(result, array, strict=True)
        assert result.flags.writeable
        assert (tmp_path / name).read_bytes().startswith(b"\x1f\x8b") == name.endswith(".gz")

    @pytest.mark.parametrize(("name", "pack"), [("file", gzip.compress), ("file.gz", bytes)])
    def test_gzip_is_told_by_content(self, tmp_path, name, pack):
        (tmp_path / name).write_bytes(pack(header(8, 1) + b"\7"))
        assert read_idx(tmp_path / name).tolist() == [7]

    @pytest.mark.parametrize("pack", [bytes, gzip.compress])
    @pytest.mark.parametrize(
        ("content", "cause"),
        [
            (b"", "truncated"),
            (header(8, 2, 2)[:-1], "truncated"),
            (header(8, 4) + b"123", "truncated"),
            (header(8, 4) + b"12345", "too long"),
            (b"<html>Not found</html>", "not an IDX file"),
            (header(10, 1) + b"1", "not an IDX file"),
            (header(8, *[1] * 100) + b"1", "impossible shape"),
            (header(8, 0, *[2**32 - 1] * 3), "impossible shape"),
        ],
    )
    def test_bad_content_is_refused(self, tmp_path, pack, content, cause):
        (tmp_path / "file").write_bytes(pack(content))
        message = refusal(read_idx, tmp_path / "file")
        assert cause in message
        assert "again" in message

    @pytest.mark.parametrize(
        ("damage", "cause"),
        [
            (lambda packed: packed[:30], "truncated"),
            (lambda packed: packed[:-4], "truncated"),
            (lambda packed: packed[:10] + b"\xff" + packed[11:], "damaged gzip"),
            (lambda packed: packed[:-8] + bytes(4) + packed[-4:], "damaged gzip"),
            (lambda packed: packed + b"junk", "damaged gzip"),
        ],
    )
    def test_damaged_gzip_is_refused(self, tmp_path, damage, cause):
        path = tmp_path / "file.gz"
        write_idx(path, IMAGES)
        path.write_bytes(damage(path.read_bytes()))
        assert cause in refusal(read_idx, path)

    @pytest.mark.parametrize("pack", [bytes, gzip.compress])
    @pytest.mark.parametrize("shape", [(10**8,), (2**32 - 1,) * 3])
    def test_a_false_header_allocates_little(self, tmp_path, pack, shape):
        content = header(8, *shape) + np.random.default_rng(0).bytes(200_000)
        (tmp_path / "file").write_bytes(pack(content))
        tracemalloc.start()
        try:
            assert "truncated" in refusal(read_idx, tmp_path / "file")
            assert tracemalloc.get_traced_memory()[1] < 8 << 20
        finally:
            tracemalloc.stop()

    def test_a_path_that_is_no_file_is_refused(self, tmp_path):
        assert "can't be read" in refusal(read_idx, tmp_path / "missing")
        assert "can't be read" in refusal(read_idx, tmp_path)

    def test_arrays_that_idx_cannot_hold_are_refused(self, tmp_path):
        with pytest.raises(ArgumentError, match=r"int64.*int32"):
            write_idx(tmp_path / "file", np.zeros(1, np.int64))
        with pytest.raises(ArgumentError, match="too long"):
            write_idx(tmp_path / "file", np.zeros((0, 2**32), np.uint8))
        assert not (tmp_path / "file").exists()


class TestMnist:
    def test_samples(self, tmp_path):
        dataset = MNIST(write_mnist(tmp_path))
        assert len(dataset) == 8
        for index in range(8):
            sample = dataset[index]
            assert type(sample) is Example
            expected = IMAGES[index, None].astype(np.float32) / 255
            np.testing.assert_allclose(sample.data, expected, rtol=2e-7, strict=True)
            assert type(sample.target) is np.int64
            assert sample.target == LABELS[index]
        assert (dataset[0].data.min(), dataset[7].data.max()) == (0, 1)

    def test_stacked_reads_are_fresh_and_equal_the_samples(self, tmp_path):
        dataset, index = MNIST(write_mnist(tmp_path)), np.array([5, 0, 5])
        for field in map(evaluated, dataset._read_stacked(index)):
            field[...] = 0
        data, target = map(evaluated, dataset._read_stacked(index))
        np.testing.assert_array_equal(data, np.stack([dataset[i].data for i in index]), strict=True)
        np.testing.assert_array_equal(target, np.array([2, 7, 2]), strict=True)

    @pytest.mark.parametrize("folder", [".", "raw", "MNIST/raw", "FashionMNIST/raw"])
    @pytest.mark.parametrize("dash", ["-", "."])
    @pytest.mark.parametrize("suffix", ["", ".gz"])
    def test_finds_the_usual_names(self, tmp_path, folder, dash, suffix):
        write_mnist(tmp_path / folder, dash=dash, suffix=suffix)
        write_mnist(tmp_path / folder, IMAGES[:3], LABELS[:3], "t10k", dash, suffix)
        assert (len(MNIST(str(tmp_path))), len(MNIST(tmp_path, train=False))) == (8, 3)

    def test_a_subclass_may_change_the_samples(self, tmp_path):
        class Labels(MNIST):
            def __getitem__(self, index):
                return super().__getitem__(index).target + 1

        assert Labels(write_mnist(tmp_path)).batch(3).collate()[0].tolist() == [8, 7, 6]

    def test_pickles_with_one_byte_a_pixel(self, tmp_path):
        images = np.zeros((8, 100, 100), np.uint8)
        pickled = pickle.dumps(MNIST(write_mnist(tmp_path, images)))
        assert len(pickled) < 1.1 * images.size
        assert pickle.loads(pickled)[0].target == 7

    def test_missing_files_are_named(self, tmp_path):
        assert "not a folder" in refusal(MNIST, tmp_path / "missing")
        assert IMAGE_NAME in refusal(MNIST, tmp_path)

    def test_files_from_two_folders_are_never_paired(self, tmp_path):
        (write_mnist(tmp_path / "MNIST/raw") / LABEL_NAME).unlink()
        (write_mnist(tmp_path / "FashionMNIST/raw") / IMAGE_NAME).unlink()
        assert f"MNIST/raw/{LABEL_NAME} is missing" in refusal(MNIST, tmp_path)

    @pytest.mark.parametrize(
        ("images", "labels", "cause"),
        [
            (IMAGES, LABELS[:7], "7 labels"),
            (LABELS, IMAGES, "swapped"),
            (IMAGES.astype(np.float32), LABELS, "not uint8 images"),
            (IMAGES, LABELS.astype(np.float32), "not integer labels"),
        ],
    )
    def test_files_with_other_arrays_are_refused(self, tmp_path, images, labels, cause):
        assert cause in refusal(MNIST, write_mnist(tmp_path, images, labels))

    def test_wrong_arguments_are_refused(self, tmp_path):
        with pytest.raises(ArgumentError, match="root"):
            MNIST(None)
        with pytest.raises(ArgumentError, match="train"):
            MNIST(write_mnist(tmp_path), "test")
