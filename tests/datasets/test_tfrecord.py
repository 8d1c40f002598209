"""TFRecord, against files that TensorFlow wrote, and against random messages."""

import contextlib
import gzip
import random
import shutil
import struct

import numpy as np
import pytest
from record_files import checked, record
from support import epoch_of, frozen
from write_with_peers import FOLDER, example, steps

import feedline as fl
from feedline.datasets import TFRecord
from feedline.datasets.records import tfrecord

EXAMPLES = (FOLDER / "examples.tfrecord").read_bytes()
STARTS = [int(line.split()[0]) for line in (FOLDER / "examples.index").read_text().splitlines()]
both_ways = pytest.mark.parametrize("pack", [bytes, gzip.compress])


def value(items, kind):
    dtype = {"int": np.int64, "float": np.float32}.get(kind)
    return np.array(items, dtype) if dtype else items


def expected(n):
    return {name: value(*feature) for name, feature in sorted(example(n).items())}


def source(tmp_path, data, columns=None):
    (tmp_path / "a.tfrecord").write_bytes(data)
    return TFRecord(tmp_path / "a.tfrecord", columns)


def numbers_and_errors(pipe):
    loader = fl.Loader(pipe, workers=0, on_error="skip")
    return [int(sample["n"][0]) for sample in loader], [error.message for error in loader.errors]


@pytest.mark.parametrize("name", ["examples", "gzip", "zlib"])
@pytest.mark.parametrize("copies", [1, 2])
def test_examples_are_read_as_written(tmp_path, name, copies):
    samples = source(tmp_path, (FOLDER / f"{name}.tfrecord").read_bytes() * copies)
    assert frozen(list(samples)) == frozen(list(map(expected, range(8))) * copies)
    assert samples._node.random_access == (name == "examples")
    assert next(iter(samples))["box"].flags.writeable


def test_sequence_examples_have_a_list_of_steps():
    samples = fl.registry.datasets.create("TFRecord", paths=str(FOLDER / "sequences.tfrecord"))
    lists = {
        name: [value(step, kind) for step in items] for name, (items, kind) in steps(2).items()
    }
    assert len(samples) == 8
    assert frozen(samples[2]) == frozen(dict(sorted({"n": value([2], "int"), **lists}.items())))


@pytest.mark.slow
@both_ways
def test_batches_stack_by_row_and_workers_give_the_same(tmp_path, pack, service):
    samples = source(tmp_path, pack(EXAMPLES), ["words", "box"])
    batch = next(iter(samples.batch(3).collate()))
    assert list(batch) == ["words", "box"]
    assert batch["words"] == [[b"w0", b""], [b"w1", b""], [b"w2", b""]]
    assert batch["box"].tolist() == [[0, -1.5], [0.25, -1.5], [0.5, -1.5]]
    pipe = samples.shuffle().batch(3).collate()
    with fl.Loader(pipe, address=service) as loader:
        assert epoch_of(loader) == epoch_of(fl.Loader(pipe, workers=0))


def test_columns_are_checked(tmp_path):
    with pytest.raises(fl.SampleError, match=r"a\.tfrecord, byte 0: the record has no \['m'\]"):
        list(source(tmp_path, EXAMPLES, ["n", "m"]))
    with pytest.raises(fl.ArgumentError, match="a list of one or more names"):
        source(tmp_path, EXAMPLES, "n")


@both_ways
def test_a_file_may_be_empty(tmp_path, pack):
    assert list(source(tmp_path, pack(b""))) == []


def test_a_length_may_look_like_gzip(tmp_path):
    data = record(field(1, b"") + field(9, bytes(0x8B1F - 6)))
    assert data.startswith(b"\x1f\x8b")
    assert list(source(tmp_path, data)) == [{}]


@both_ways
def test_damage_is_one_named_bad_sample(tmp_path, pack):
    rng, bounds = random.Random(0), [*STARTS, len(EXAMPLES)]
    for _ in range(40):
        n = rng.randrange(8)
        inside = rng.choice([rng.randrange(1, 12), rng.randrange(12, bounds[n + 1] - bounds[n])])
        data, at = bytearray(EXAMPLES), bounds[n] + inside
        data[at] ^= rng.randrange(1, 256)
        is_cut = rng.random() < 0.3
        numbers, (message,) = numbers_and_errors(
            source(tmp_path, pack(data[:at] if is_cut else data))
        )
        assert numbers == [*range(n), *(() if is_cut or inside < 12 else range(n + 1, 8))]
        assert f"a.tfrecord, byte {bounds[n]:,}: " in message


def test_a_cut_gzip_file_gives_its_whole_records(tmp_path):
    numbers, (message,) = numbers_and_errors(source(tmp_path, gzip.compress(EXAMPLES)[:-20]))
    assert (numbers, "gzip data is cut short" in message) == (list(range(7)), True)


@both_ways
@pytest.mark.parametrize(
    ("data", "words"),
    [
        (checked(struct.pack("<Q", 1 << 60)), "over the limit of 1 GiB"),
        (checked(struct.pack("<Q", 1 << 30)), "ends within a record"),
        (record(b"plain text"), "no Example or SequenceExample"),
        (record(b"\x18\x01"), "no Example or SequenceExample"),
    ],
)
def test_records_that_are_refused(tmp_path, pack, data, words):
    numbers, (message,) = numbers_and_errors(source(tmp_path, pack(EXAMPLES + data)))
    assert (len(numbers), words in message) == (8, True)


@pytest.mark.parametrize("name", ["a.index", "a.idx", "a.tfrecord.idx"])
def test_an_index_finds_the_records_after_a_damaged_length(tmp_path, name):
    shutil.copy(FOLDER / "examples.index", tmp_path / name)
    (tmp_path / "a.tfrecord").write_bytes(bytes(4) + EXAMPLES[4:])
    numbers, errors = numbers_and_errors(TFRecord(tmp_path / "a.*"))
    assert (numbers, len(errors)) == (list(range(1, 8)), 1)


@pytest.mark.parametrize("index", [b"", b"0 x", b"0 16\n", b"0 " + b"9" * 30, b"0 -5 7"])
def test_an_index_that_does_not_fit_is_not_used(tmp_path, index):
    (tmp_path / "a.idx").write_bytes(index)
    with pytest.warns(fl.FeedlineWarning, match=r"index of .*a\.tfrecord"):
        assert len(source(tmp_path, EXAMPLES)) == 8


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number >> 7)


def field(number, data):
    return varint(number << 3 | 2) + varint(len(data)) + data


def random_message(rng):
    """An Example in any of the forms that protocol buffers allow, and its features."""

    def unknown():
        return rng.choice([b"", b"", field(40, b"?"), b"\x48\x80\x01", b"\x49" + bytes(8)])

    message, features = b"", {}
    for name in rng.choices(["a", "é", "", "long" * 40], k=rng.randrange(1, 5)):
        kind, count = rng.choice(["byte", "float", "int"]), rng.choice([0, 1, 3, 60])
        if kind == "int":
            bits = rng.choice([7, 20, 64])
            items = [rng.getrandbits(rng.randint(1, bits)) for _ in range(count)]
            items = [item - (item >> 63 << 64) for item in items]
            parts, number, tag = list(map(varint, items)), 3, b"\x08"
        elif kind == "float":
            items = [rng.randrange(-99, 99) / 4 for _ in range(count)]
            parts, number, tag = [struct.pack("<f", item) for item in items], 2, b"\x0d"
        else:
            items = [rng.randbytes(rng.choice([0, 5, 200])) for _ in range(count)]
            parts, number, tag = [field(1, item) for item in items], 1, b""
        feature, cut = field(number % 3 + 1, b""), rng.randint(0, count)
        for run in (parts[:cut], parts[cut:]):
            is_packed = tag and rng.random() < 0.7
            body = field(1, b"".join(run)) if is_packed else b"".join(tag + part for part in run)
            feature += field(number, body + unknown())
        entry = rng.sample([field(1, name.encode()), field(2, feature), unknown()], 3)
        message += field(1, field(1, b"".join(entry)) + unknown()) + unknown()
        features[name] = value(items, kind)
    return message, features


def test_random_messages_give_their_values():
    rng = random.Random(0)
    for _ in range(300):
        message, features = random_message(rng)
        assert frozen(tfrecord.parse(message)) == frozen(features)


def test_damaged_messages_raise_only_value_errors():
    rng, refused = random.Random(1), 400
    for _ in range(400):
        message = bytearray(random_message(rng)[0])
        at = rng.randrange(len(message))
        message[at : at + rng.randrange(12)] = rng.choice([rng.randbytes(3), b"\xff" * 11])
        with contextlib.suppress(ValueError):
            tfrecord.parse(bytes(message))
            refused -= 1
    assert refused > 300


@pytest.mark.parametrize("before", [b"", bytes(200)])
@pytest.mark.parametrize("number", [b"\xff" * 10 + b"\x01", b"\x80"])
def test_integers_that_do_not_end_are_refused(before, number):
    with pytest.raises(ValueError, match="a number"):
        tfrecord.parse(field(1, field(1, field(2, field(3, field(1, before + number))))))
