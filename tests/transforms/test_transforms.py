import collections
import pickle

import numpy as np
import pytest

import feedline as fl
from feedline import batchify
from feedline.errors import ArgumentError
from feedline.example import Example
from feedline.protocol import slots
from feedline.transforms import (
    BatchLambda,
    BatchTransform,
    Compose,
    Lambda,
    Normalize,
    Stack,
    TensorLambda,
    TensorTransform,
    Transform,
)

MEAN, STDDEV = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class Increment(Transform):
    def apply(self, example):
        return example + 1


class Negate(TensorTransform):
    def __call__(self, tensor):
        return -tensor


class Clipped(Normalize):
    def __call__(self, tensor):
        return super().__call__(tensor).clip(-1, 1)


def double(value):
    return value * 2


def pixels(shape, dtype="float32"):
    return np.asarray(np.random.default_rng(0).random(shape) * 255).astype(dtype)


class TestBaseClasses:
    @pytest.mark.parametrize("cls", [BatchTransform, Transform, TensorTransform])
    def test_are_abstract(self, cls):
        with pytest.raises(TypeError, match="abstract"):
            cls()

    def test_a_transform_applies_to_each_example(self):
        assert Increment()(1) == 2
        assert Increment().apply_batch([1, 2]) == [2, 3]

    @pytest.mark.parametrize(
        "make",
        [
            lambda data: Example(data, 7),
            lambda data: (data, 7, "name"),
            lambda data: [data, 7],
            lambda data: {"target": 7, "data": data},
            lambda data: collections.OrderedDict(data=data, target=7),
            lambda data: np.array([data]),
            lambda data: data,
        ],
    )
    def test_a_tensor_transform_changes_only_the_data_of_a_copy(self, make):
        example = make(1)
        result = Negate().apply(example)
        assert type(result) is type(example)
        assert result == make(-1)
        assert example == make(1)

    @pytest.mark.parametrize("example", [{"picture": 1}, (), "text", None])
    def test_data_that_is_not_found_points_to_input_col(self, example):
        with pytest.raises(ArgumentError, match="input_col"):
            Negate().apply(example)

    def test_lambdas(self):
        assert Lambda(double).apply_batch([(1,), (2,)]) == [(1, 1), (2, 2)]
        assert TensorLambda(double).apply_batch([(1, 0), (2, 0)]) == [(2, 0), (4, 0)]
        assert TensorLambda(double)(3) == 6
        assert BatchLambda(double)([1, 2]) == [1, 2, 1, 2]

    def test_stack(self):
        batch = Stack()([Example(np.zeros(3), 1), Example(np.ones(3), 2)])
        assert (batch.data.shape, batch.target.tolist()) == ((2, 3), [1, 2])

    def test_builtin_is_true_only_without_user_code(self):
        builtins = Normalize(0, 1), Stack(), Compose(Normalize(0, 1), Stack())
        lambdas = Lambda(double), TensorLambda(double), BatchLambda(double)
        others = *lambdas, Increment(), Clipped(0, 1), Compose(Stack(), double)
        assert all(transform.builtin for transform in builtins)
        assert not any(transform.builtin for transform in others)

    def test_repr_is_stable_through_pickling(self):
        compose = Compose(Normalize(0.5, [1, 2]), double, Negate(), batchify.AsList(), Stack())
        assert repr(pickle.loads(pickle.dumps(compose))) == (
            "Compose(Normalize(0.5, [1.0, 2.0]), Lambda(double), Negate(), "
            "BatchLambda(AsList()), Stack())"
        )


class TestNormalize:
    @pytest.mark.parametrize("shape", [(), (5,), (4, 5), (3, 4, 5), (2, 3, 4, 5)])
    @pytest.mark.parametrize("mean", [2, [2]])
    def test_keeps_the_shape_and_the_input(self, shape, mean):
        data = pixels(shape)
        np.testing.assert_array_equal(Normalize(mean, 4)(data), (data - 2) / 4, strict=True)
        np.testing.assert_array_equal(data, pixels(shape))

    @pytest.mark.parametrize(
        ("shape", "axis"), [((3,), 0), ((4, 3), 1), ((3, 3, 3), 0), ((3, 3, 3, 3), 1)]
    )
    def test_per_channel(self, shape, axis):
        result = Normalize([1, 2, 3], [1, 2, 4])(np.full(shape, 5))
        channels = np.moveaxis(result, axis, 0)
        assert [np.unique(channel).tolist() for channel in channels] == [[4], [1.5], [0.5]]

    @pytest.mark.parametrize("dtype", ["?", "u1", "i8", "f2", "f4", "f8"])
    def test_gives_float32_unless_the_data_is_float64(self, dtype):
        result = Normalize(3, 2)(np.ones(1, dtype))
        assert result.dtype == ("f8" if dtype == "f8" else "f4")
        assert result.tolist() == [-1]

    @pytest.mark.parametrize("shape", [(), (4,), (4, 4), (1, 4, 4), (4, 4, 3), (3, 1, 4, 4)])
    def test_another_channel_count_is_refused(self, shape):
        with pytest.raises(ArgumentError, match="3 channels") as caught:
            Normalize(MEAN, STDDEV)(np.zeros(shape))
        assert str(shape) in str(caught.value)

    def test_data_that_is_not_numbers_is_refused(self):
        with pytest.raises(ArgumentError, match="real numbers"):
            Normalize(0, 1).apply(("photo.jpg", 1))

    @pytest.mark.parametrize(
        ("mean", "stddev"),
        [
            (0, 0),
            (0, [1, 0]),
            (0, 1e-60),
            ([0, 0], [1, 1, 1]),
            ([], 1),
            ("0", 1),
            (None, 1),
            (np.nan, 1),
            (np.eye(2), 1),
            ([1, [2, 3]], 1),
        ],
    )
    def test_wrong_arguments_are_refused(self, mean, stddev):
        with pytest.raises(ArgumentError, match="Normalize"):
            Normalize(mean, stddev)

    @pytest.mark.parametrize("dtype", ["u1", "i8", "f2", "f4", "f8"])
    @pytest.mark.parametrize("shape", [(3,), (5, 3), (3, 7, 5), (2, 3, 7, 5)])
    @pytest.mark.parametrize("normalize", [Normalize(0.1307, 0.3081), Normalize(MEAN, STDDEV)])
    def test_whole_columns_give_the_same_bits(self, normalize, shape, dtype):
        columns = Example(pixels((3, *shape), dtype), np.arange(3))
        expected = Stack()([normalize.apply(Example(*row)) for row in zip(*columns, strict=True)])
        (result,) = fl.source(columns).map(normalize).batch(3).collate()
        assert type(result) is Example
        for field, expected_field in zip(result, expected, strict=True):
            np.testing.assert_array_equal(field, expected_field, strict=True)
        np.testing.assert_array_equal(columns.data, pixels((3, *shape), dtype))

    def test_the_batch_axis_is_not_taken_for_channels(self):
        with pytest.raises(fl.SampleError, match="3 channels"):
            list(fl.source(np.zeros((3, 4, 4))).map(Normalize(MEAN, STDDEV)).batch(3).collate())

    def test_a_subclass_gets_each_example_of_a_column(self):
        data, clipped = np.full((2, 3), 9.0), Clipped(0, 1)
        (batch,) = fl.source(data).map(clipped).batch(2).collate()
        assert batch.tolist() == [clipped(row).tolist() for row in data] != data.tolist()

    def test_a_result_of_its_own_takes_no_room_in_the_slot(self):
        writer = slots.SlotWriter(slots.Arena.create(), 0)
        with slots.writing_to(writer):
            Normalize(0, 1).apply(pixels((4, 3, 64, 64)))
        assert writer.size == 0

    @pytest.mark.parametrize("kind", ["float32", "uint8", "bfloat16", "gradient"])
    def test_tensors_stay_tensors_and_agree_with_torch(self, kind):
        torch = pytest.importorskip("torch")
        data = torch.from_numpy(pixels((3, 4, 5)))
        data = data.requires_grad_() if kind == "gradient" else data.to(getattr(torch, kind))
        mean, stddev = (torch.tensor(values).view(3, 1, 1) for values in (MEAN, STDDEV))
        result = Normalize(MEAN, STDDEV).apply(data)
        assert (result.dtype, result.requires_grad) == (torch.float32, data.requires_grad)
        torch.testing.assert_close(result, (data - mean) / stddev, rtol=3e-7, atol=0)


class TestCompose:
    def test_applies_in_order_to_an_example_or_a_batch(self):
        compose = Compose(Increment(), double)
        assert compose(1) == 4
        assert compose.apply_batch([1, 2]) == [4, 6]
        assert Compose()(1) == 1

    def test_steps_are_flattened(self):
        first, last = Increment(), Stack()
        steps = Compose([first, Compose(double, Compose(last))]).steps
        assert (steps[0], steps[1].fn, steps[2:]) == (first, double, (last,))
        assert type(steps[1]) is Lambda

    @pytest.mark.parametrize("make", [Example, lambda *pair: list(pair)])
    def test_steps_after_stack_get_the_whole_batch(self, make):
        batch = [make(1, "a"), make(2, "b")]
        data, target = Compose(TensorLambda(double), Stack(), Negate())(batch)
        assert (data.tolist(), target) == ([-2, -4], ["a", "b"])

    def test_steps_after_a_batch_step_that_gives_a_list_get_examples(self):
        assert Compose(BatchLambda(sorted), double)([2, 1]) == [2, 4]

    def test_a_batchify_function_is_a_batch_step(self):
        assert Compose(double, batchify.Pad())([[1], []]).tolist() == [[1, 1], [0, 0]]

    def test_a_batch_step_refuses_one_example(self):
        with pytest.raises(ArgumentError, match="takes a batch"):
            Compose(Stack()).apply(Example(1, 2))

    @pytest.mark.parametrize(
        "make", [lambda: Compose(double, 1), lambda: Compose(Stack), lambda: Lambda(None)]
    )
    def test_wrong_arguments_are_refused(self, make):
        with pytest.raises(ArgumentError, match=r"Compose|Lambda"):
            make()
