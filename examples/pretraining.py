"""Goes on pretraining DistilGPT-2 on several corpora, and resumes with another mixture.

    python examples/write_corpora.py run
    torchrun --nproc-per-node 2 examples/pretraining.py run 3 web=6 code=3 books=1
    torchrun --nproc-per-node 3 examples/pretraining.py run 6 web=2 code=1 books=1 math=4

Each corpus is tokenized once, into run/tokens, and later runs read those files. The second run has
more steps, other weights, a fourth corpus and another world size. Each rank logs every step's loss
with the documents that it came from. With `--shards 6` in both runs, each rank reads only its own
part, and takes two rows a step on any world size. Each run ends by validating on a held-out part of
its corpora. The rows are short, so that a CPU is enough.
"""

import argparse
import json
from functools import cache
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import distributed
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel
from torch.optim import AdamW, Optimizer
from transformers import AutoModelForCausalLM

import feedline as fl
from feedline import batchify, datasets, text

TOKENIZER, END_OF_TEXT = "openai-community/gpt2", 50256
GLOBAL_BATCH, LENGTH = 12, 32
FRACTIONS = [0.995, 0.005]


@cache
def parts(folder: Path, name: str) -> list[fl.Pipe]:
    """The training and the held-out part, which are the same in every run."""
    if name in ("web", "books"):
        rows = datasets.Parquet(folder / f"{name}-*.parquet", columns=["text"])
    else:
        rows = datasets.JSONLines(folder / f"{name}-*.jsonl.zst")
    # The ranks do this work once between them, and a finished folder opens at once.
    tokens = rows.map(text.Tokenize(TOKENIZER)).save(folder / "tokens" / name, workers=1)
    return tokens.random_split(FRACTIONS)


def documents(folder: Path, weights: dict[str, float]) -> fl.Pipe:
    corpora = {name: parts(folder, name)[0].shuffle() for name in weights}
    return fl.mix(corpora, weights, stop="never", size=len)


def batches(folder: Path, weights: dict[str, float], ranks: int, shards: int | None) -> fl.Pipe:
    mixed = documents(folder, weights)
    if shards:
        mixed = mixed.sharding_filter(shards=shards)
    rows = mixed.pack(LENGTH, eos=END_OF_TEXT)
    return rows.batch(GLOBAL_BATCH // (shards or ranks)).collate(batchify.Packed())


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
    model.eval()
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
    parser.add_argument("--model", default="distilbert/distilgpt2", help="with GPT-2's tokens")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    options = parser.parse_args()
    weights = {name: float(weight) for name, weight in (w.split("=") for w in options.weights)}
    checkpoint = options.folder / "checkpoint"

    distributed.init_process_group("gloo")
    model = DistributedDataParallel(AutoModelForCausalLM.from_pretrained(options.model).train())
    optimizer = AdamW(model.parameters(), lr=options.learning_rate, fused=True)
    pipe = batches(options.folder, weights, distributed.get_world_size(), options.shards)
    with fl.Loader(pipe.take(options.steps), workers=1, output="torch") as loader:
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
