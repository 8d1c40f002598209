"""Packed and balanced images with captions for SmolVLM: `python examples/vision_language.py`.

Samples are packed and dealt by their lengths alone, so each rank decodes only its own images.
"""

import io
import random
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

import feedline as fl
from feedline import batchify

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Small images, which aren't split, keep this quick on a CPU. A token stands for 64 by 64 pixels.
SIDE, IMAGE_TOKENS, LENGTH = 128, 4, 96
# What an image costs the vision tower, in tokens of the language model.
IMAGE_COST = 40
COLOURS = ["red", "green", "blue", "yellow"]
IMAGE_FIELDS = ["pixel_values", "pixel_attention_mask"]

Sample = dict[str, Any]


def generated(count: int) -> list[Sample]:
    """Every fourth sample has no image."""
    rng, samples = random.Random(0), []
    for number in range(count):
        colours = rng.choices(COLOURS, k=rng.randint(1, 6))
        image, file = Image.new("RGB", (SIDE, SIDE), "white"), io.BytesIO()
        for place, colour in enumerate(colours):
            ImageDraw.Draw(image).circle((14 + 20 * place, rng.randint(10, 118)), 9, colour)
        image.save(file, "PNG")
        images = [file.getvalue()] if number % 4 else []
        samples.append({"images": images, "caption": f"Dots in {', '.join(colours)}."})
    return samples


@cache
def processor() -> Any:
    from transformers import AutoProcessor

    size = {"longest_edge": SIDE}
    loaded = AutoProcessor.from_pretrained(
        MODEL, do_image_splitting=False, size=size, max_image_size=size
    )
    loaded.image_seq_len = IMAGE_TOKENS
    return loaded


def tokenize(sample: Sample) -> Sample:
    """The processor's text for an image is the same for all images, so none is opened here."""
    image = f"<global-img>{'<image>' * IMAGE_TOKENS}"
    images = f"<fake_token_around_image>{image}<fake_token_around_image>" * len(sample["images"])
    prompt = f"<|im_start|>User:{images or ' '}Describe it.<end_of_utterance>\nAssistant:"
    answer = f" {sample['caption']}<end_of_utterance>"
    asked, answered = processor().tokenizer([prompt, answer], add_special_tokens=False)["input_ids"]
    return {
        "input_ids": np.array(asked + answered),
        "completion_mask": np.array([0] * len(asked) + [1] * len(answered)),
        "images": sample["images"],
    }


def decode(sample: Sample) -> Sample:
    images = [Image.open(io.BytesIO(data)) for data in sample["images"]]
    # One entry of the first axis for each image, which is the axis that `concat` joins.
    pixels = processor().image_processor([[image] for image in images]) if images else {}
    return {key: sample[key] for key in ("input_ids", "completion_mask")} | dict(pixels)


def cost(row: list[Sample]) -> int:
    return sum(len(each["input_ids"]) + IMAGE_COST * len(each["images"]) for each in row)


def training_pipe(samples: list[Sample], rows: int = 2) -> fl.Pipe:
    pipe = fl.source(samples).shuffle().map(tokenize)
    pipe = pipe.pack_samples(lambda sample: len(sample["input_ids"]), LENGTH)
    # After `batch`, each element is a row: a list of samples.
    pipe = pipe.batch(rows, balance=cost).map_each(lambda row: list(map(decode, row)))
    return pipe.collate(batchify.Packed(pad_to=LENGTH, concat=IMAGE_FIELDS))


def pretrained() -> Any:
    import torch
    from transformers import AutoModelForImageTextToText

    return AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)


if __name__ == "__main__":
    model = pretrained().requires_grad_(False)
    with fl.Loader(training_pipe(generated(60)), workers=1, seed=0, output="torch") as loader:
        for step, batch in enumerate(islice(loader, 2)):
            images = len(batch.get("pixel_values", ()))
            print(f"Step {step}: {images} images, loss {model(**batch).loss:.2f}")
