"""Long texts, which pass from one stage to the next as UTF-8."""

import numpy as np
import pytest

from feedline.columns import kinds
from feedline.columns.kinds import Objects
from feedline.protocol.codec import Codec

TEXTS = ["", "a" * 4000, "\xe9\u4e2d\U0001f600" * 300, "\ud83d\ude00 \udc00\0", "end"]


def sent(column):
    codec = Codec()
    return kinds.unpacked(codec.decode(codec.encode(kinds.packed({"text": column}))))["text"]


def encoded():
    return sent(kinds.with_texts_encoded(Objects(list(TEXTS))))


def test_they_are_cut_joined_and_sent_on_without_being_decoded():
    column = sent(kinds.joined([encoded()[1:], encoded()[:2], encoded()[:0]]))
    assert [type(part) for part in kinds.packed(column)[1:]] == [np.ndarray] * 2
    assert len(column) == 6 and column.nbytes > 8000
    assert list(column) == TEXTS[1:] + TEXTS[:2]


def test_they_behave_as_any_objects():
    assert list(encoded()[np.array([3, 0, 3])]) == [TEXTS[3], "", TEXTS[3]]
    assert list(encoded()[::-2]) == TEXTS[::-2]
    assert list(kinds.joined([encoded(), Objects([None])])) == [*TEXTS, None]
    copy = (column := encoded()).copy()
    column.items[0] = 1
    assert (list(column), list(copy)) == ([1, *TEXTS[1:]], TEXTS)


@pytest.mark.parametrize("items", [[], ["short"], ["a" * 4000, None], [np.str_("a" * 4000)]])
def test_other_columns_stay_as_they_are(items):
    assert kinds.with_texts_encoded(column := Objects(items)) is column
