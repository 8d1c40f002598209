import copy
import pickle

import pytest

from feedline.text import Tokenize, encoders


@pytest.mark.slow
def test_unpickling_loads_the_tokenizer_so_that_forks_share_it(small):
    function = Tokenize(small)
    encoders.encoder_of.cache_clear()
    loaded = pickle.loads(pickle.dumps(function))
    assert encoders.encoder_of.cache_info().currsize == 1
    assert loaded("some text").tolist() == small.encode("some text", add_special_tokens=False).ids
    assert encoders.encoder_of.cache_info().misses == 1


@pytest.mark.slow
@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy])
def test_a_copy_loads_nothing_until_it_is_called(small, copied):
    function = Tokenize(small)
    encoders.encoder_of.cache_clear()
    other = copied(function)
    assert encoders.encoder_of.cache_info().currsize == 0
    assert other("some text").tolist() == function("some text").tolist()
