import collections
import dataclasses
import pickle
import subprocess
import sys
import types
from collections.abc import MutableMapping

import numpy as np
import pytest

from feedline.batchify import Append, AsList, BatchifyFunction, Group, Pad, Stack
from feedline.errors import ArgumentError, BatchError
from feedline.example import Example
from feedline.protocol import slots


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def assert_array(actual, values, dtype):
    assert type(actual) is np.ndarray
    assert actual.dtype == dtype
    assert actual.tolist() == values


def refusal(function, samples):
    with pytest.raises(BatchError) as caught:
        function(samples)
    return caught.value


@dataclasses.dataclass
class Plain:
    x: object
    y: object


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: int
    y: str
    unset: int = dataclasses.field(init=False, default=0)

    def __post_init__(self):
        assert isinstance(self.x, int)


class AttributeDict(dict):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.__dict__ = self


class Wrapper(MutableMapping):
    def __init__(self, **fields):
        self.fields = fields

    def __getitem__(self, key):
        return self.fields[key]

    def __setitem__(self, key, value):
        self.fields[key] = value

    def __delitem__(self, key):
        del self.fields[key]

    def __iter__(self):
        return iter(self.fields)

    def __len__(self):
        return len(self.fields)


class TestStack:
    @pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 0), (1, 4, 5)])
    @pytest.mark.parametrize("dtype", ["?", "u1", "i8", "f2", "f4", ">i4", "c8", "M8[s]", "U3"])
    def test_arrays_stack_as_in_numpy(self, shape, dtype):
        rng = np.random.default_rng(0)
        samples = [np.asarray(rng.integers(0, 99, shape)).astype(dtype) for _ in range(3)]
        batch = Stack()(samples)
        np.testing.assert_array_equal(batch, np.stack(samples), strict=True)
        assert batch.dtype.isnative

    def test_any_layout_becomes_a_fresh_contiguous_array(self):
        image = np.arange(9).reshape(3, 3)
        samples = [image.T, image[::-1], np.broadcast_to(7, (3, 3))]
        batch = Stack()(samples)
        assert batch.tolist() == [sample.tolist() for sample in samples]
        assert batch.flags.c_contiguous and batch.flags.writeable
        assert not np.shares_memory(Stack()([image]), image)

    @pytest.mark.parametrize(
        ("samples", "dtype"),
        [
            ([True, False], bool),
            ([1, -2], np.int64),
            ([0.1, 2.0], np.float64),
            ([1j, 2], np.complex128),
            ([1, 2.5], np.float64),
            ([True, 2], np.int64),
            ([np.uint8(1), np.uint8(2)], np.uint8),
            ([np.uint8(1), 300], np.int64),
            ([np.float32(0.5), 0.1], np.float64),
            ([np.array(1, np.int8), np.int16(300)], np.int16),
            ([1, 2**63 + 1], np.uint64),
            ([-1, 2**63 + 1], object),
            ([1, 2**70 + 1], object),
            ([0.5, 2**53 + 1], object),
            ([np.uint64(2**60 + 1), np.int64(-1)], np.int64),
        ],
    )
    def test_numbers_keep_their_exact_values(self, samples, dtype):
        exact = [np.asarray(sample).item() for sample in samples]
        assert_array(Stack()(samples), exact, dtype)

    def test_mixed_arrays_are_promoted(self):
        assert_array(Stack()([np.array([1]), np.array([1.5], "f4")]), [[1], [1.5]], np.float64)
        assert_array(Stack()([np.array(["a"]), np.array(["bcd"])]), [["a"], ["bcd"]], "U3")
        large = [np.array([2**64 - 1], np.uint64), np.array([-1])]
        assert_array(Stack()(large), [[2**64 - 1], [-1]], object)

    @pytest.mark.parametrize(
        "samples",
        [
            ["a", "bc"],
            [b"a", b"\0"],
            [np.str_("a"), np.str_("bc")],
            [None, None],
            ["caption", None],
            [{1}, {2, 3}],
            [Plain, Frozen],
        ],
    )
    def test_strings_and_other_objects_stay_a_list(self, samples):
        (column,) = Stack()([(sample,) for sample in samples])
        assert type(column) is list
        assert column == samples

    @pytest.mark.parametrize("make", [lambda *pair: pair, lambda *pair: list(pair), Example])
    def test_sequences_keep_their_type(self, make):
        batch = Stack()([make(1, "a"), make(2, "b")])
        assert type(batch) is type(make(0, 0))
        assert_array(batch[0], [1, 2], np.int64)
        assert batch[1] == ["a", "b"]

    @pytest.mark.parametrize(
        "make",
        [
            dict,
            collections.OrderedDict,
            collections.Counter,
            collections.UserDict,
            collections.ChainMap,
            types.MappingProxyType,
            AttributeDict,
            lambda fields: collections.defaultdict(list, fields),
            lambda fields: Wrapper(**fields),
        ],
    )
    def test_mappings_keep_their_type_and_the_samples_stay_unchanged(self, make):
        samples = [make({"x": 1, "y": 2}), make({"y": 4, "x": 3})]
        batch = Stack()(samples)
        assert type(batch) is type(samples[0])
        assert {key: value.tolist() for key, value in batch.items()} == {"x": [1, 3], "y": [2, 4]}
        assert dict(samples[0]) == {"x": 1, "y": 2}

    def test_dict_subclasses_keep_their_behaviour(self):
        assert Stack()([AttributeDict(x=1), AttributeDict(x=2)]).x.tolist() == [1, 2]
        assert Stack()([collections.defaultdict(list, x=1)]).default_factory is list

    @pytest.mark.parametrize("cls", [Plain, Frozen])
    def test_dataclasses_keep_their_type(self, cls):
        samples = [cls(1, "a"), cls(2, "b")]
        batch = Stack()(samples)
        assert type(batch) is cls
        assert (batch.x.tolist(), batch.y) == ([1, 2], ["a", "b"])
        assert samples[0] == cls(1, "a")

    def test_empty_containers_stay_empty(self):
        assert Stack()([((), {}, [])] * 2) == ((), {}, [[], []])

    @pytest.mark.parametrize("row", [0, 1, 3])
    @pytest.mark.parametrize(
        ("usual", "odd"),
        [((2, 3), (1, 3)), ((2, 3), (2, 1)), ((2, 3), (3, 2)), ((2,), (2, 1)), ((), (1,))],
    )
    def test_a_ragged_field_is_named_with_its_row_and_both_shapes(self, usual, odd, row):
        samples = [
            {"pair": Example((Plain(np.zeros(odd if place == row else usual), 0),), 0)}
            for place in range(4)
        ]
        error = refusal(Stack(), samples)
        assert error.row == row
        parts = "sample['pair'].data[0].x", str(usual), str(odd), "batchify.Pad", "batchify.AsList"
        assert all(part in str(error) for part in parts)

    def test_lengths_that_add_up_are_still_ragged(self):
        assert refusal(Stack(), [np.zeros(2), np.zeros(2), np.zeros(1), np.zeros(3)]).row == 2

    @pytest.mark.parametrize(
        ("usual", "odd", "words"),
        [
            ((1, 2), (1, 2, 3), "length 3"),
            ({"a": 1}, {"b": 1}, "['b']"),
            ({"a": 1}, {"a": 1, "b": 1}, "['a', 'b']"),
            ({"a": 1}, collections.defaultdict(int, b=1), "['b']"),
            (Plain(1, "a"), Frozen(1, "a"), "unset"),
            (Example(1, 2), collections.namedtuple("Swapped", "target data")(1, 2), "fields"),
            (1, None, "NoneType"),
            (1, "1", "str"),
            ({"a": 1}, (1,), "tuple"),
            (np.array([1]), np.array(["1"]), "dtype <U1"),
        ],
    )
    def test_unlike_samples_are_refused(self, usual, odd, words):
        for samples, row in ([usual, usual, odd], 2), ([odd, usual, usual], 0):
            error = refusal(Stack(), samples)
            assert error.row == row
            assert words in str(error)


class TestStackWithTorch:
    def test_agrees_with_default_collate(self, torch):
        samples = [
            {
                "example": Example(torch.rand(1, 4, 4), torch.tensor(i)),
                "array": np.full(3, i, np.int16),
                "numbers": (i, i / 3, i > 1, np.float32(i)),
            }
            for i in range(4)
        ]
        ours, theirs = Stack()(samples), torch.utils.data.default_collate(samples)
        for mine, other in zip(
            [*ours["example"], ours["array"], *ours["numbers"]],
            [*theirs["example"], theirs["array"], *theirs["numbers"]],
            strict=True,
        ):
            assert type(mine) is np.ndarray
            np.testing.assert_array_equal(mine, other.numpy(), strict=True)

    def test_unusual_tensors_become_arrays(self, torch):
        assert_array(Stack()([torch.ones(1, requires_grad=True)] * 2), [[1], [1]], np.float32)
        assert_array(Stack()([torch.ones(1), np.ones(1, "f4")]), [[1], [1]], np.float32)
        wider = [torch.ones(1), torch.tensor([0.1], dtype=torch.float64)]
        assert_array(Stack()(wider), [[1], [0.1]], np.float64)
        mixed = [torch.ones(1, dtype=torch.bfloat16), torch.tensor([257])]
        assert_array(Stack()(mixed), [[1], [257]], np.float64)

    def test_bfloat16_stays_a_tensor(self, torch):
        one, two = (torch.ones(n, dtype=torch.bfloat16) for n in (1, 2))
        for batch, values in (
            (Stack()([one, one]), [[1], [1]]),
            (Pad()([one, two]), [[1, 0], [1, 1]]),
            (Append()([one, two])[1], [[1, 1]]),
        ):
            assert (batch.dtype, batch.tolist()) == (torch.bfloat16, values)

    @pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
    @pytest.mark.parametrize(("usual", "odd"), [((2,), (3,)), ((), (1,)), ((2,), (0,))])
    def test_ragged_tensors_are_refused(self, torch, dtype, usual, odd):
        samples = [torch.zeros(shape, dtype=getattr(torch, dtype)) for shape in (usual, odd, usual)]
        error = refusal(Stack(), samples)
        assert error.row == 1
        assert f"shape {odd}" in str(error)

    def test_sparse_tensors_are_refused(self, torch):
        assert "batchify.AsList" in str(refusal(Stack(), [torch.eye(2).to_sparse()] * 2))

    def test_torch_is_never_imported(self):
        code = (
            "import sys; from feedline import batchify; "
            "batchify.Stack()([(1, object())]); print('torch' in sys.modules)"
        )
        assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


class TestPad:
    def test_pads_lists_and_arrays(self):
        batch, lengths = Pad(-1, return_lengths=True)([[1, 2, 3], np.array([4]), []])
        assert_array(batch, [[1, 2, 3], [4, -1, -1], [-1, -1, -1]], np.int64)
        assert_array(lengths, [3, 1, 0], np.int64)

    def test_pads_every_axis(self):
        rng = np.random.default_rng(0)
        samples = [rng.random(rng.integers(0, 5, 3), np.float32) for _ in range(20)]
        expected = [np.pad(x, [(0, 6 - n) for n in x.shape], constant_values=9) for x in samples]
        batch = Pad(9, round_to=3, axes=(0, 1, 2))(samples)
        np.testing.assert_array_equal(batch, np.stack(expected), strict=True)

    @pytest.mark.parametrize(("length", "width"), [(0, 0), (1, 8), (8, 8), (9, 16)])
    def test_rounds_up(self, length, width):
        assert Pad(round_to=8)([np.ones(length)]).shape == (1, width)

    def test_an_empty_list_fits_any_rank(self):
        assert_array(Pad()([[], [[1, 2]]]), [[[0, 0]], [[1, 2]]], np.int64)

    def test_dtype_is_promoted_or_chosen(self):
        assert_array(Pad()([[1], [0.5, 2]]), [[1, 0], [0.5, 2]], np.float64)
        assert_array(Pad(dtype="int16")([[1], [2, 3]]), [[1, 0], [2, 3]], np.int16)
        tokens = [np.array([65535], np.uint16), np.array([], np.uint16)]
        assert_array(Pad(-100, dtype="int64")(tokens), [[65535], [-100]], np.int64)

    def test_agrees_with_pad_sequence(self, torch):
        samples = [torch.rand(length, 2) for length in (3, 1, 5)]
        expected = torch.nn.utils.rnn.pad_sequence(samples, batch_first=True, padding_value=-1)
        np.testing.assert_array_equal(Pad(-1)(samples), expected.numpy(), strict=True)

    @pytest.mark.parametrize(
        ("val", "dtype"), [(-1, "u1"), (0.5, "i8"), (np.nan, "i8"), (2, "?"), (-1e9, "f2")]
    )
    def test_a_padding_value_that_would_change_is_refused(self, val, dtype):
        assert "can't hold" in str(refusal(Pad(val), [np.ones(1, dtype)]))
        with pytest.raises(ArgumentError, match="can't hold"):
            Pad(val, dtype)

    @pytest.mark.parametrize("odd", [[300], [0.5], [np.nan]])
    def test_values_that_the_dtype_would_change_are_refused(self, odd):
        assert refusal(Pad(dtype="uint8"), [[1, 2], odd]).row == 1

    @pytest.mark.parametrize(
        ("samples", "row", "words"),
        [
            ([[1], [[1]], [2]], 1, "number of axes"),
            ([[1], "text"], 1, "batchify.AsList"),
            ([([1, 2], 0)], 0, "batchify.Group"),
            ([{"a": "text"}], 0, "batchify.Group"),
            ([1, 2], None, "batchify.Stack"),
        ],
    )
    def test_other_samples_are_refused(self, samples, row, words):
        error = refusal(Pad(), samples)
        assert error.row == row
        assert words in str(error)


class TestGroup:
    @pytest.mark.parametrize("group", [Group(Pad(), AsList()), Group([Pad(), list])])
    @pytest.mark.parametrize("make", [lambda *pair: pair, Example, Plain])
    def test_by_position(self, group, make):
        batch = group([make([1], 0), make([2, 3], 1)])
        assert type(batch) is type(make(0, 0))
        tokens, labels = (batch.x, batch.y) if make is Plain else batch
        assert (tokens.tolist(), labels) == ([[1, 0], [2, 3]], [0, 1])

    def test_by_name(self):
        group = Group({"target": sum, "data": AsList()})
        samples = [Example("a", 1), Example("b", 2)]
        assert group(samples) == Example(["a", "b"], 3)
        assert group([sample._asdict() for sample in samples]) == {"data": ["a", "b"], "target": 3}

    def test_errors_name_the_nested_field(self):
        group = Group({"a": Group(list, Stack())})
        error = refusal(group, [{"a": (0, np.zeros(n))} for n in (1, 1, 2)])
        assert error.row == 2
        assert "sample['a'][1]" in str(error)

    def test_a_subclass_that_overrides_call_is_called(self):
        class Doubled(Stack):
            def __call__(self, samples):
                return super().__call__(samples) * 2

        assert Group(Doubled())([(1,), (2,)])[0].tolist() == [2, 4]

    @pytest.mark.parametrize(
        ("group", "sample", "words"),
        [
            (Group(Stack()), (1, 2), "2 fields"),
            (Group(Stack()), {"a": 1}, "by key"),
            (Group({"a": Stack()}), {"a": 1, "b": 2}, "['a', 'b']"),
            (Group({"a": Stack(), "b": Stack()}), {"a": 1}, "['a', 'b']"),
            (Group(Stack()), np.zeros(1), "no fields"),
        ],
    )
    def test_functions_must_match_the_fields(self, group, sample, words):
        assert words in str(refusal(group, [sample]))


class TestLists:
    @pytest.mark.parametrize(
        ("append", "shapes"),
        [
            (Append(), [(1, 2, 3), (1, 4)]),
            (Append(batch_axis=1), [(2, 1, 3), (4, 1)]),
            (Append(batch_axis=-1), [(2, 3, 1), (4, 1)]),
            (Append(expand=False), [(2, 3), (4,)]),
        ],
    )
    def test_append_copies_each_sample(self, append, shapes):
        samples = [np.arange(6).reshape(2, 3), [1, 2, 3, 4]]
        batch = append(samples)
        assert [array.shape for array in batch] == shapes
        assert [array.ravel().tolist() for array in batch] == [[0, 1, 2, 3, 4, 5], [1, 2, 3, 4]]
        assert not np.shares_memory(batch[0], samples[0])

    def test_append_refuses_an_axis_out_of_range(self):
        assert refusal(Append(batch_axis=2), [np.eye(2), np.zeros(2)]).row == 1

    def test_as_list_keeps_the_samples(self):
        samples = [np.zeros(1), "text", None]
        batch = AsList()(samples)
        assert batch is not samples
        assert list(map(id, batch)) == list(map(id, samples))


@pytest.mark.parametrize("function", [Stack(), Pad(), Group(Stack()), Append(), AsList()], ids=repr)
def test_only_a_batch_with_samples_is_taken(function):
    assert "empty batch" in str(refusal(function, []))
    assert ".batch(n)" in str(refusal(function, {"a": 1}))


@pytest.mark.parametrize(
    "make",
    [
        lambda: Pad("0"),
        lambda: Pad(dtype="text"),
        lambda: Pad(dtype=str),
        lambda: Pad(round_to=0),
        lambda: Pad(return_lengths="yes"),
        lambda: Append(batch_axis=0.5),
        lambda: Group(),
        lambda: Group(Stack),
        lambda: Group({"a": 1}),
    ],
)
def test_wrong_arguments_are_refused(make):
    with pytest.raises(ArgumentError, match=r"Pad|Append|Group"):
        make()


def test_builtin_is_true_only_without_user_code():
    class Mine(BatchifyFunction):
        def __call__(self, samples):
            return samples

    class MyStack(Stack):
        pass

    builtins = Stack(), Pad(), Append(), AsList(), Group(Pad(), Group({"a": Stack()}))
    others = Mine(), MyStack(), Group(Stack(), list), Group(Group(MyStack()))
    assert all(function.builtin for function in builtins)
    assert not any(function.builtin for function in others)


def test_repr_is_stable_through_pickling():
    group = Group({"a": Pad(1, "int32", 8, True), "b": Group(Stack(), sum)})
    assert repr(pickle.loads(pickle.dumps(group))) == (
        "Group({'a': Pad(val=1, dtype='int32', round_to=8, return_lengths=True), "
        "'b': Group(Stack(), sum)})"
    )


@pytest.mark.parametrize(
    "produce",
    [
        lambda: Stack()([np.ones((64, 64))] * 2),
        lambda: Stack()([pytest.importorskip("torch").ones(64, 64)] * 2),
        lambda: Stack()([1] * 4096),
        lambda: Pad(1)([np.ones(4096), np.ones(1)]),
        lambda: Pad(1)([np.ones((64, 64)), np.ones((1, 1))]),
        lambda: Append()([np.ones(4096)])[0],
    ],
)
def test_batches_are_written_straight_into_the_slot(produce):
    writer = slots.SlotWriter(slots.Arena.create(), 0)
    with slots.writing_to(writer):
        batch = produce()
    assert (batch == 1).all()
    assert writer.place(batch) == 0
    assert writer.size == batch.nbytes


def test_a_null_among_numbers_is_to_be_filled_or_filtered():
    with pytest.raises(BatchError, match=r"\['n'\] has type NoneType in row 1.*Fill.*filter"):
        Stack()([{"n": 1}, {"n": None}, {"n": 3}])
