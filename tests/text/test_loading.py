import pickle

import pytest

from feedline.text import Tokenize, encoders


@pytest.mark.slow
def test_unpickling_loads_the_tokenizer_so_that_forks_share_it(small):
    function = Tokenize(small)
    encoders.encoder_of.cache_clear()
    copy = pickle.loads(pickle.dumps(function))
    assert encoders.encoder_of.cache_info().currsize == 1
    assert copy("some text").tolist() == small.encode("some text", add_special_tokens=False).ids
    assert encoders.encoder_of.cache_info().misses == 1
