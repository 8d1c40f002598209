"""`text.Chat`, against TRL's own labels."""

import copy
import importlib.util

import chats
import numpy as np
import pytest

import feedline as fl
from feedline import text
from feedline.fingerprint.of_pipes import fingerprint, gap
from feedline.graph.graph import Graph

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tokenizer():
    return chats.smollm2_tokenizer()


def with_template(tokenizer, template):
    changed = copy.copy(tokenizer)
    changed.chat_template = template
    return changed


def listed(rows):
    return [{name: ids.tolist() for name, ids in row.items()} for row in rows]


@pytest.mark.parametrize(
    ("rows", "assistant_only", "max_length"),
    [
        (chats.MESSAGES, True, None),
        (chats.MESSAGES, True, 48),
        (chats.MESSAGES, False, 48),
        (chats.COMPLETIONS, True, None),
        (chats.COMPLETIONS, False, None),
        (chats.STRINGS, False, None),
    ],
)
def test_labels_are_those_of_trl(tokenizer, rows, assistant_only, max_length, tmp_path):
    options = {"assistant_only_loss": assistant_only, "max_length": max_length}
    expected = chats.as_trl_prepares(rows, tokenizer, tmp_path, **options)
    chat = text.Chat(tokenizer, assistant_only=assistant_only, max_length=max_length)
    loader = fl.Loader(fl.source(rows).map(chat), workers=0, on_error="skip")
    assert listed(loader) == expected
    assert len(loader.errors) == len(rows) - len(expected) == bool(assistant_only and max_length)


def test_tools_are_rendered_as_in_trl(tokenizer, tmp_path):
    from trl.chat_template_utils import qwen2_5_chat_template

    tokenizer = with_template(tokenizer, qwen2_5_chat_template)
    (row,) = listed(map(text.Chat(tokenizer), chats.WITH_TOOLS))
    assert [row] == chats.as_trl_prepares(
        chats.WITH_TOOLS, tokenizer, tmp_path, assistant_only_loss=True
    )
    as_array = chats.WITH_TOOLS[0] | {"tools": np.array([{"name": "a"}, {"name": "b"}])}
    assert '"name": "b"' in tokenizer.decode(text.Chat(tokenizer)(as_array)["input_ids"])
    learned = tokenizer.decode([label for label in row["labels"] if label != -100])
    assert "<tool_call>" in learned and "Adds." not in learned
    assert "Adds." in tokenizer.decode(row["input_ids"])


def test_a_name_reaches_workers_and_takes_any_field(tokenizer):
    expected = listed(map(text.Chat(tokenizer), chats.MESSAGES))
    chat = text.Chat(chats.SMOLLM2, "turns")
    rows = [{"turns": row["messages"]} for row in chats.MESSAGES]
    with fl.Loader(fl.source(rows).map(chat), workers=1) as loader:
        assert listed(loader) == expected
    assert listed([chat(rows[0]["turns"])]) == expected[:1]


def test_a_template_without_markers_is_refused(tokenizer, monkeypatch):
    unknown = with_template(tokenizer, "{% for m in messages %}{{ m.content }}{% endfor %}")
    with pytest.raises(fl.ArgumentError, match=r"TRL has no marked one.*assistant_only=False"):
        text.Chat(unknown)
    with pytest.raises(fl.ArgumentError, match="no chat template"):
        text.Chat(with_template(tokenizer, None))
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "trl" and find(name))
    with pytest.raises(fl.ArgumentError, match="pip install trl"):
        text.Chat(tokenizer)


def test_bad_samples_and_tokenizers_are_told_the_remedy(tokenizer):
    chat = text.Chat(tokenizer, max_length=8)
    for sample, message in [
        (chats.turns(user="Hi"), "no assistant's turn"),
        (chats.MESSAGES[0], "max_length=8 leaves nothing"),
        ({"text": "Hi"}, "field="),
        ({"messages": "Hi"}, "list of dicts"),
    ]:
        with pytest.raises(fl.FeedlineError, match=message):
            list(fl.source([sample]).map(chat))
    with pytest.raises(fl.ArgumentError, match="not a Tokenizer"):
        text.Chat(tokenizer.backend_tokenizer)


def test_the_fingerprint_is_complete():
    def of(chat):
        found = fingerprint(Graph(fl.source(chats.MESSAGES).map(chat)._node), None)
        assert gap(found) is None
        return found

    tokenizer = chats.smollm2_tokenizer()
    first = of(chat := text.Chat(tokenizer))
    chat(chats.MESSAGES[0])
    other = chats.smollm2_tokenizer()
    other("used before", truncation=True, max_length=1)
    assert first == of(chat) == of(text.Chat(other))
    other.add_tokens(["Hello"])
    marked = with_template(tokenizer, "{% generation %}{{ messages }}{% endgeneration %}")
    others = text.Chat(other), text.Chat(marked), text.Chat(tokenizer, max_length=9)
    assert len({first, *map(of, others)}) == 4
