"""Pretrains a tiny transformer on several corpora, and goes on with another mixture.

    python examples/write_corpora.py run
    torchrun --nproc-per-node 2 examples/pretraining.py run 20 web=6 code=3 books=1
    torchrun --nproc-per-node 3 examples/pretraining.py run 40 web=2 code=1 books=1 math=4

The second run has more steps, other weights, a fourth corpus and another world size. Each rank logs
every step's loss with the documents that it came from.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
import transformers
from torch import distributed

import feedline as fl
from feedline import batchify, datasets

GLOBAL_BATCH, LENGTH, END_OF_TEXT = 12, 128, 256


def tokenize(row: dict[str, str]) -> np.ndarray:
    """One token a byte. Open a real tokenizer with `fl.per_worker`."""
    return np.frombuffer(row["text"].encode(), np.uint8).astype(np.int32)


def corpus(folder: Path, name: str) -> fl.Pipe:
    if name == "books":
        return datasets.Tokens(folder / "books").shuffle()
    if name == "web":
        rows = datasets.Parquet(folder / "web-*.parquet", columns=["text"])
    else:
        rows = datasets.JSONLines(folder / f"{name}-*.jsonl.zst")
    return rows.shuffle().map(tokenize).filter(lambda tokens: len(tokens) >= 20)


def documents(folder: Path, weights: dict[str, float]) -> fl.Pipe:
    corpora = {name: corpus(folder, name) for name in weights}
    return fl.mix(corpora, weights, stop="never", size=len)


def make_loader(folder: Path, weights: dict[str, float], steps: int) -> fl.Loader:
    rows = documents(folder, weights).pack(LENGTH, eos=END_OF_TEXT)
    batches = rows.batch(GLOBAL_BATCH // distributed.get_world_size()).collate(batchify.Packed())
    return fl.Loader(batches.take(steps), workers=1, share=True, output="torch")


def make_model() -> torch.nn.Module:
    config = transformers.LlamaConfig(
        vocab_size=END_OF_TEXT + 1,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    return torch.nn.parallel.DistributedDataParallel(transformers.LlamaForCausalLM(config))


def log_step(folder: Path, loader: fl.Loader, loss: float) -> None:
    rows = [[[o.input, o.path, o.index] for o in row] for row in loader.info.origins]
    with open(folder / f"steps-{distributed.get_rank()}.jsonl", "a") as log:
        print(json.dumps({"step": loader.info.step, "loss": loss, "origins": rows}), file=log)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("steps", type=int)
    parser.add_argument("weights", nargs="+", metavar="CORPUS=WEIGHT")
    options = parser.parse_args()
    weights = {name: float(weight) for name, weight in (w.split("=") for w in options.weights)}
    checkpoint = options.folder / "checkpoint.pt"

    distributed.init_process_group("gloo")
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    with make_loader(options.folder, weights, options.steps) as loader:
        if checkpoint.exists():
            model_state, optimizer_state, loader_state = torch.load(checkpoint)
            model.load_state_dict(model_state)
            optimizer.load_state_dict(optimizer_state)
            loader.load_state_dict(loader_state, remix=True)
        for batch in loader:
            loss = model(**batch).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            log_step(options.folder, loader, loss.item())
        # All ranks have the same state, so one of them saves it.
        if distributed.get_rank() == 0:
            torch.save(
                [model.state_dict(), optimizer.state_dict(), loader.state_dict()], checkpoint
            )
            for name, given in loader.stats().inputs.items():
                print(f"{name}: {given.elements} documents, {given.size} tokens")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
