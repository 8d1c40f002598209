"""Pretrains a tiny transformer on several corpora, and goes on with another mixture.

    python examples/write_corpora.py run
    torchrun --nproc-per-node 2 examples/pretraining.py run 20 web=6 code=3 books=1
    torchrun --nproc-per-node 3 examples/pretraining.py run 40 web=2 code=1 books=1 math=4

The second run has more steps, other weights, a fourth corpus and another world size. Each rank logs
every step's loss with the documents that it came from. With `--shards 6` in both runs, each rank
reads only its own files, and takes two rows a step on any world size. Each run ends by validating
on a held-out part of its corpora.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch import distributed
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim import AdamW, Optimizer

import feedline as fl
from feedline import batchify, datasets

GLOBAL_BATCH, LENGTH, END_OF_TEXT = 12, 128, 256
FRACTIONS = [0.99, 0.01]


def tokenize(row: dict[str, str]) -> np.ndarray:
    """One token a byte. Open a real tokenizer with `fl.per_worker`."""
    return np.frombuffer(row["text"].encode(), np.uint8).astype(np.int32)


def parts(folder: Path, name: str) -> list[fl.Pipe]:
    """The training and the held-out part, which are the same in every run."""
    if name == "books":
        return datasets.Tokens(folder / "books").random_split(FRACTIONS)
    if name == "web":
        rows = datasets.Parquet(folder / "web-*.parquet", columns=["text"])
    else:
        rows = datasets.JSONLines(folder / f"{name}-*.jsonl.zst")
    texts = rows.random_split(FRACTIONS)
    return [part.map(tokenize).filter(lambda tokens: len(tokens) >= 20) for part in texts]


def documents(folder: Path, weights: dict[str, float]) -> fl.Pipe:
    corpora = {name: parts(folder, name)[0].shuffle() for name in weights}
    return fl.mix(corpora, weights, stop="never", size=len)


def batches(folder: Path, weights: dict[str, float], ranks: int, shards: int | None) -> fl.Pipe:
    mixed = documents(folder, weights)
    if shards:
        mixed = mixed.sharding_filter(shards=shards)
    rows = mixed.pack(LENGTH, eos=END_OF_TEXT)
    return rows.batch(GLOBAL_BATCH // (shards or ranks)).collate(batchify.Packed())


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


@torch.no_grad()
def held_out_loss(folder: Path, names: list[str], model: torch.nn.Module) -> float:
    """Each token counts once on any world size, since filler rows have no labels."""
    first, *others = (parts(folder, name)[1] for name in names)
    rows = first.concat(*others).pack(LENGTH, eos=END_OF_TEXT)
    sums = torch.zeros(2)
    for batch in fl.Loader(rows.batch(4).collate(batchify.Packed()), workers=0, output="torch"):
        sums[0] += model(**batch, num_items_in_batch=1).loss  # the sum, not the mean
        sums[1] += (batch["labels"] != -100).sum()
    distributed.all_reduce(sums)
    return float(sums[0] / sums[1])


def save(path: Path, model: torch.nn.Module, optimizer: Optimizer, loader: fl.Loader) -> None:
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments, "loader": loader}, checkpoint_id=path)


def resume(path: Path, model: torch.nn.Module, optimizer: Optimizer, loader: fl.Loader) -> None:
    weights, moments = get_state_dict(model, optimizer)
    # Given the loader itself, `dcp.load` would load its state too, but without `remix`.
    state = {"model": weights, "optimizer": moments, "loader": loader.state_dict()}
    dcp.load(state, checkpoint_id=path)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    loader.load_state_dict(state["loader"], remix=True)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("steps", type=int)
    parser.add_argument("weights", nargs="+", metavar="CORPUS=WEIGHT")
    parser.add_argument("--shards", type=int)
    options = parser.parse_args()
    weights = {name: float(weight) for name, weight in (w.split("=") for w in options.weights)}
    checkpoint = options.folder / "checkpoint"

    distributed.init_process_group("gloo")
    model = make_model()
    optimizer = AdamW(model.parameters(), lr=0.01)
    pipe = batches(options.folder, weights, distributed.get_world_size(), options.shards)
    with fl.Loader(pipe.take(options.steps), workers=1, share=True, output="torch") as loader:
        if checkpoint.exists():
            resume(checkpoint, model, optimizer, loader)
        for batch in loader:
            loss = model(**batch).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            log_step(options.folder, loader, loss.item())
        save(checkpoint, model, optimizer, loader)
        validation = held_out_loss(options.folder, sorted(weights), model)
        if distributed.get_rank() == 0:
            print(f"Held-out loss: {validation:.3f}")
            for name, given in loader.stats().inputs.items():
                print(f"{name}: {given.elements} documents, {given.size} tokens")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
