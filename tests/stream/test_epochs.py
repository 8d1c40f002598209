"""What is made for which epoch."""

import pytest

import feedline as fl


class Seasons:
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([self.epoch] * 2)


@pytest.mark.parametrize("opened", [lambda data: data, lambda data: lambda: data])
def test_an_iterable_is_told_the_epoch(opened):
    loader = fl.Loader(fl.source(opened(data := Seasons())), workers=0)
    assert [list(loader) for _ in range(3)] == [[0, 0], [1, 1], [2, 2]]
    assert data.epoch is None


def test_each_pass_over_an_iterable_has_a_number_of_its_own():
    loader = fl.Loader(fl.source(Seasons()).repeat(3), workers=0)
    assert len({*loader, *loader}) == 6


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_nothing_is_made_for_epochs_past_the_last(workers, tmp_path):
    def noted(n):
        (tmp_path / f"{fl.context().epoch} {n}").touch()
        return n

    with fl.Loader(fl.source(range(6)).map(noted).batch(2), workers=workers, epochs=2) as loader:
        assert [len(list(loader)) for _ in range(3)] == [3, 3, 0]
        assert loader.skip(1) == 0
    assert {path.name[0] for path in tmp_path.iterdir()} == {"0", "1"}
