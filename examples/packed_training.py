"""Fine-tuning a tiny Llama on packed conversations: `python examples/packed_training.py`."""

import random

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import feedline as fl
from feedline import batchify

EOS, IGNORED = 256, -100
WORDS = ["red", "green", "blue", "one", "two", "three"]


def conversations(count: int) -> list[dict[str, str]]:
    """No two are alike, so a held-out one is new to the model."""
    rng, texts = random.Random(0), {}
    while len(texts) < count:
        texts[" ".join(rng.choices(WORDS, k=rng.randint(1, 8)))] = None
    return [{"prompt": f"Shout {text}: ", "answer": text.upper()} for text in texts]


def tokenize(chat: dict[str, str]) -> dict[str, list[int]]:
    """One token a byte. Only the answer is learned."""
    prompt, answer = list(chat["prompt"].encode()), list(chat["answer"].encode())
    return {"input_ids": prompt + answer, "labels": [IGNORED] * len(prompt) + answer}


def packed(chats: fl.Pipe) -> fl.Pipe:
    return chats.map(tokenize).pack(256, eos=EOS, split=False).batch(4).collate(batchify.Packed())


def training_pipe(chats: fl.Pipe | list[dict[str, str]]) -> fl.Pipe:
    return packed(fl.source(chats).shuffle())


@torch.no_grad()
def loss_per_token(model: LlamaForCausalLM, chats: fl.Pipe) -> float:
    total = tokens = 0
    for batch in fl.Loader(packed(chats), workers=0, output="torch"):
        total += model(**batch, num_items_in_batch=1).loss.item()  # the sum, not the mean
        tokens += int((batch["labels"] != IGNORED).sum())
    return total / tokens


def tiny_model() -> LlamaForCausalLM:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=EOS + 1,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    return LlamaForCausalLM(config)


if __name__ == "__main__":
    model = tiny_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    train, held_out = fl.source(conversations(440)).random_split([400, 40])
    with fl.Loader(training_pipe(train), seed=0, output="torch") as loader:
        for epoch in range(2):
            answers = 0
            for batch in loader:
                loss = model(**batch).loss
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                answers += int((batch["labels"] == EOS).sum())
            validation = loss_per_token(model, held_out)
            print(f"Epoch {epoch}: {answers} answers, held-out loss {validation:.2f}")
