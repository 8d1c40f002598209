"""`pipe[i]`, called again and again."""

import gc
import pickle
import random
import weakref

import numpy as np
import pytest

import feedline as fl
from feedline.graph.global_rngs import GlobalRngs
from feedline.graph.graph import Graph


def test_a_later_lookup_builds_no_graph_and_saves_no_generator(monkeypatch):
    pipe = fl.source(list("abc")).skip(1)
    before = pickle.dumps(pipe)
    assert pipe[0] == "b"
    monkeypatch.setattr(Graph, "__init__", None)
    monkeypatch.setattr(GlobalRngs, "__init__", None)
    assert (pipe[1], pipe[-2]) == ("c", "b")
    assert pickle.dumps(pipe) == before


def test_a_lookup_sees_the_data_as_it_is_now():
    pipe = fl.source(data := ["a", "b"])
    assert pipe[1] == "b"
    data[1] = "c"
    data.append("d")
    assert [pipe[1], fl.source(data)[2]] == ["c", "d"]


def test_a_lookup_that_draws_leaves_the_generators_alone():
    pipe, state = fl.source([0]).map(lambda _: random.random()), random.getstate()
    assert pipe[0] == pipe[0]
    assert random.getstate() == state


class Corpus:
    def __init__(self, refers_back):
        self.array = np.arange(3)
        self.pipe = fl.source(self.array)
        self.pipe = self.pipe.map(self.doubled) if refers_back else self.pipe

    def doubled(self, number):
        return 2 * number


@pytest.mark.slow
@pytest.mark.parametrize("refers_back", [False, True])
def test_a_lookup_keeps_no_data_alive(refers_back):
    corpus = Corpus(refers_back)
    assert corpus.pipe[0] == 0
    array = weakref.ref(corpus.array)
    del corpus
    gc.collect()
    assert array() is None
