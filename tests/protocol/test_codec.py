import collections
import dataclasses

import msgpack
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import frozen

import feedline as fl
from feedline.protocol import messages
from feedline.protocol.codec import Codec
from feedline.protocol.errors import ProtocolError
from feedline.protocol.slots import ALIGNMENT, Arena, SlotWriter
from feedline.protocol.totals import Totals

Box = dataclasses.make_dataclass("Box", ["content"])
Pair = collections.namedtuple("Pair", "left right")
CODEC = Codec([Box, Pair])
DTYPES = ["?", "u1", "i8", ">i4", "f2", ">f8", "c8", "S3", "U2", "M8[s]", "m8[ms]", "i2,f4", "O"]
SHAPES = [(), (0,), (2, 0), (3,), (5,), (3, 2), (2, 3, 2), (150, 120)]
TORCH_DTYPES = [torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.complex128]
LAYOUTS = [
    lambda array: array,
    lambda array: array.T,
    lambda array: array[::-2] if array.ndim else array,
    lambda array: np.broadcast_to(array, array.shape),  # read-only
]


def numbers(shape):
    return np.random.default_rng(0).integers(0, 99, shape)


def array_of(dtype, shape, layout):
    return layout(numbers(shape[:1] if dtype == "O" else shape).astype(dtype))


def tensor_of(dtype, shape, transposed):
    tensor = torch.from_numpy(numbers(shape)).to(dtype)
    return tensor.transpose(0, -1) if transposed else tensor


def containers(items):
    lists, dicts = st.lists(items, max_size=5), st.dictionaries(st.text("ab"), items, max_size=3)
    return st.one_of(
        lists,
        lists.map(tuple),
        dicts,
        dicts.map(collections.OrderedDict),
        dicts.map(lambda fields: collections.defaultdict(list, fields)),
        st.dictionaries(st.integers() | st.tuples(st.booleans()), items, max_size=2),
        items.map(lambda item: [item] * 5),
        st.builds(Box, items),
        st.builds(Pair, items, items),
        st.builds(fl.Example, items, items),
    )


arrays = st.builds(array_of, *map(st.sampled_from, (DTYPES, SHAPES, LAYOUTS)))
leaves = st.one_of(
    st.sampled_from([None, True, "é\ud800", b"\xff", bytearray(b"a"), 1.5, 1j, {1}]),
    st.sampled_from([0, 2**64 - 1, 2**64, -(2**63), -(2**63) - 1]),
    st.sampled_from(DTYPES).map(lambda dtype: numbers(1).astype(dtype)[0]),
    arrays,
    st.builds(tensor_of, st.sampled_from(TORCH_DTYPES), st.sampled_from(SHAPES), st.booleans()),
)


def round_trip(value, writer=None, arena=None):
    frames = [bytes(frame) for frame in CODEC.encode(value, writer)]
    return CODEC.decode(frames, arena.view(1, writer.size) if writer and writer.size else None)


@pytest.fixture(params=["frames", "slot"])
def send(request):
    if request.param == "frames":
        return round_trip
    arena = Arena.create()
    return lambda value: round_trip(value, SlotWriter(Arena.attach(arena.locator), 1), arena)


@settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(value=st.recursive(leaves, containers, max_leaves=8))
def test_values_keep_every_type_and_byte(send, value):
    assert frozen(send(value)) == frozen(value)


@pytest.mark.parametrize("dtype", DTYPES)
def test_arrays_come_back_equal_writable_and_aligned(send, dtype):
    for shape in SHAPES:
        for layout in LAYOUTS:
            array = array_of(dtype, shape, layout)
            _, result = send((np.ones(1, "u1"), array))
            assert frozen(result) == frozen(send(array)) == frozen(array)
            assert result.flags.writeable and result.flags.aligned


@pytest.mark.parametrize("dtype", TORCH_DTYPES)
def test_tensors(send, dtype):
    tensors = [tensor_of(dtype, shape, flip) for shape in SHAPES for flip in (False, True)]
    assert frozen(send(tensors)) == frozen(tensors)


@pytest.mark.parametrize(
    "item",
    [
        lambda i: 2**62 * i,
        lambda i: np.float16(i),
        lambda i: np.arange(i, dtype=">i2"),
        lambda i: np.full(1000, i),
        lambda i: np.ones((1,) * i),
        lambda i: np.ones((1,) * (i + 1)),
        lambda i: np.ones((2, i)),
        lambda i: np.ones((0, 2) if i else (0,)),
        lambda i: np.ones(2, "f4" if i else "i4"),
        lambda i: np.array(["a" * i]),
        lambda i: {"a": i, "b": np.arange(i)},
        lambda i: {"a": 1, "b": 2} if i else {"b": 1, "a": 2},
        lambda i: {},
        lambda i: Pair(i, (str(i),) * i),
    ],
)
def test_long_lists_of_like_items(send, item):
    items = list(map(item, range(9)))
    assert frozen(send(items)) == frozen(items)


def tagged(tensor):
    tensor.tag = "a"
    return tensor


@pytest.mark.parametrize(
    "other",
    [
        lambda tensor: tensor,
        lambda tensor: tensor.double(),
        lambda tensor: tensor.T.contiguous().T,
        lambda tensor: torch.ones(3, 4)[:, :2],
        lambda tensor: tensor[:0],
        lambda tensor: tensor[0, 0],
        lambda tensor: tensor.requires_grad_(),
        lambda tensor: tensor._neg_view(),
        tagged,
    ],
)
@pytest.mark.parametrize("at", [0, 3])
def test_a_list_of_small_tensors_keeps_what_sets_one_apart(send, other, at):
    def traits(tensor):
        return tensor.tolist(), tensor.dtype, tensor.stride(), tensor.requires_grad, vars(tensor)

    items = [torch.arange(2.0 * n).reshape(n, 2) for n in (3, 1, 2, 3, 5)]
    items[at] = other(items[at])
    assert list(map(traits, send(items))) == list(map(traits, items))


def test_like_tensors_travel_as_one_and_arrive_with_storages_of_their_own(send):
    items = [torch.full((1 + n % 3, 4), n) for n in range(100)]
    assert len(CODEC.encode(items)[0]) < 200
    assert [t.untyped_storage().nbytes() for t in send(items)] == [t.nbytes for t in items]


def test_listed_classes_come_back_as_themselves(send):
    assert list(map(type, send([Box(1), Pair(1, 2)]))) == [Box, Pair]


def test_arrays_made_in_a_slot_are_not_copied_even_after_it_grows():
    arena = Arena.create()
    writer = SlotWriter(arena, 1)
    early = writer.empty((100, 100), np.dtype("i8"))
    early[:] = numbers(early.shape)
    writer.empty((100 << 20,), np.dtype("u1"))
    views, size = (early, early[50:], early.reshape(-1).view("u1")), writer.size
    views += (torch.from_numpy(early),)
    results = round_trip(views, writer, arena)
    assert frozen(results) == frozen(views)
    assert writer.size == size
    assert results[0].ctypes.data % ALIGNMENT == 0
    assert frozen(round_trip(early.T, writer, arena)) == frozen(early.T)


def test_a_truncated_sample_is_refused():
    tree, heap = CODEC.encode(np.arange(9))
    for frames in ([tree[:-3], heap], [tree, heap[:-1]], [tree]):
        with pytest.raises(ProtocolError):
            CODEC.decode(frames)


@pytest.mark.parametrize(
    "message",
    [
        messages.OpenJob("job", ("source", "é"), ""),
        messages.Task(1, 0, 2, 2**40, 0, b"\xff", "arena", 3, ((1, 2**64 - 1, "died", ""),)),
        messages.Result(7, 1, 0, 64, 0.5),
        messages.Status({"jobs": ({"name": "a"},)}),
        messages.Probe(),
        messages.Demand("job", 1, Totals(2.0, 1.0, 6, 2.0, 60, 2)),
    ],
)
def test_messages_round_trip(message):
    ((decoded, frames),) = messages.decode(messages.encode(message, [b"frame"]))
    assert (frozen(decoded), frames) == (frozen(message), [b"frame"])


def test_another_version_is_refused_with_the_remedy():
    with pytest.raises(ProtocolError, match="same release"):
        messages.decode(msgpack.packb((messages.VERSION + 1, "Probe")))


@pytest.mark.parametrize(
    "members",
    [
        [],
        [()],
        ["abc"],
        [("Nothing", (), ())],
        [({}, (), ())],
        [("Probe", (1,), ())],
        [("Probe", {}, ())],
        [("Probe", (), None)],
        [("Probe", (), ("text",))],
        [("CloseLane", ("1",), ())],
        [("Taken", (1, (1, None)), ())],
        [("Probe", (), ()), b"junk"],
        [("Progress", (0, 1, (1.0, 1.0)), ())],
        [("Progress", (0, 1, Totals(batches="1")), ())],
        [("Totals", Totals(), ())],
    ],
)
def test_malformed_messages_are_refused(members):
    with pytest.raises(ProtocolError):
        messages.decode(msgpack.packb((messages.VERSION, *members)))


@pytest.mark.parametrize("data", [b"", b"\xc1", b"\x01", b"\x93\x01", b"\x91" * 2000])
def test_noise_is_refused(data):
    with pytest.raises(ProtocolError):
        messages.decode(data)


def test_named_tuples_that_index_in_their_own_way_keep_their_fields():
    class Transitions(Pair):
        __slots__ = ()

        def __getitem__(self, step):
            return self.left[step], self.right[step]

    codec, sent = Codec([Transitions]), [Transitions([n, 1, 2], [3, 4, n]) for n in range(4)]
    assert codec.decode(codec.encode(sent)) == sent


def test_long_bytes_travel_outside_the_tree():
    long = bytes(range(256)) * 100
    value = [long, [{"jpg": long[n:], "cls": b"1"} for n in range(4)], [b"", long]]
    frames = Codec().encode(value)
    assert len(frames[0]) < 1000
    assert repr(Codec().decode(frames)) == repr(value)


def test_long_texts_come_back_equal_and_lie_outside_the_tree(send):
    texts = ["", "a" * 20_000, "é\0\U0001f600" * 999, "\ud83d", "\ude00\ud83d\ude00"]
    assert send(texts) == texts
    assert len(CODEC.encode(texts)[0]) < 100


def test_long_texts_of_latin_letters_take_a_byte_a_letter(send):
    texts = ["wörd\x80ÿ" * 3000, "", "a"]
    assert send(texts) == texts
    assert len(CODEC.encode(texts)[-1]) == len("".join(texts))


@dataclasses.dataclass(frozen=True)
class Counted:
    number: int

    def __setstate__(self, state):
        vars(self).update(number=state["number"] + 1)


def test_integers_of_any_size_travel_among_other_plain_values(send):
    numbers = [None, 0.5, *(sign * 2**bits for sign in (1, -1) for bits in (63, 64, 71, 72, 999))]
    assert repr(send([numbers, *numbers])) == repr([numbers, *numbers])


def test_flat_dataclasses_travel_by_column(send):
    boxes = [Box(np.arange(n)) for n in range(99)]
    assert frozen(send(boxes)) == frozen(boxes)
    assert len(CODEC.encode(boxes)[0]) < 200


def test_dataclasses_keep_their_cycles_and_their_own_way_of_pickling(send):
    boxes = [Box(None) for _ in range(5)]
    for box in boxes:
        box.content = [box]
    assert all(box.content[0] is box for box in send(boxes))
    assert send([Counted(1)] * 5) == [Counted(2)] * 5


@pytest.mark.parametrize("count", [1, 5])
def test_two_fields_of_a_dataclass_stay_one_array_in_a_list_of_any_length(send, count):
    boxes = [Box(np.zeros(2)) for _ in range(count)]
    for box in boxes:
        box.target = box.content
    assert all(box.target is box.content for box in send(boxes))


def test_a_long_pickle_and_long_bytes_beside_text_lie_outside_the_tree(send):
    value = [Box(bytearray(50_000)), {"jpg": bytes(50_000), "name": "a"}]
    assert send(value) == value
    assert len(CODEC.encode(value)[0]) < 200
