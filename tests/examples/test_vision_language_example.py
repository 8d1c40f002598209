"""examples/vision_language.py."""

import io
from itertools import islice

import pytest
from example_pipes import names_in, output_of
from PIL import Image
from rank_steps import ranks_of
from support import frozen, through_json

import feedline as fl

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # torch's threads spin on a busy machine


@pytest.fixture(scope="module")
def example():
    return names_in("vision_language.py")


def test_it_runs():
    assert "Step 1: " in output_of("vision_language.py")


def samples_by_step(loaders, most=None):
    """Each step's real rows, as their tokens, labels and samples."""

    def rows(loader):
        for batch in islice(loader, most):
            found = zip(batch["input_ids"], batch["labels"], loader.info.origins, strict=True)
            yield list(map(frozen, found))[: len(batch["labels"]) - loader.info.padding]

    steps = zip(*(list(rows(loader)) for loader in loaders), strict=True)
    return [sorted(row for share in step for row in share) for step in steps]


@pytest.mark.filterwarnings("ignore:Each of the . ranks")
def test_it_resumes_exactly_on_another_world_size(example):
    samples = example["generated"](60)
    on_two, on_three = example["training_pipe"](samples, 3), example["training_pipe"](samples, 2)
    before = samples_by_step(stopped := ranks_of(on_two, 2), 2)
    state = through_json(stopped[0])
    after = samples_by_step(ranks_of(on_three, 3, state))
    assert after
    assert before + after == samples_by_step(ranks_of(on_two, 2))
    for resumed, unbroken in zip(ranks_of(on_three, 3, state), ranks_of(on_three, 3), strict=True):
        assert list(map(frozen, resumed)) == list(map(frozen, unbroken))[2:]


def test_a_packed_batch_has_the_loss_of_its_samples_taken_singly(example):
    samples, processor = example["generated"](5), example["processor"]()
    model, singly = example["pretrained"]().requires_grad_(False), 0
    for sample in samples:  # as the processor alone makes them
        images = [Image.open(io.BytesIO(data)) for data in sample["images"]]
        question = [{"type": "image"}] * len(images) + [{"type": "text", "text": "Describe it."}]
        answer = f" {sample['caption']}<end_of_utterance>"
        chat = [{"role": "user", "content": question}]
        prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(text=prompt + answer, images=images or None, return_tensors="pt")
        labels = inputs["input_ids"].clone()
        labels[:, : -len(processor.tokenizer(answer)["input_ids"])] = -100
        singly += model(**inputs, labels=labels, num_items_in_batch=1).loss.item()
    (batch,) = fl.Loader(example["training_pipe"](samples, 5), workers=0, output="torch")
    assert 1 < len(batch["input_ids"]) < len(samples)
    assert model(**batch, num_items_in_batch=1).loss.item() == pytest.approx(singly, rel=1e-4)
