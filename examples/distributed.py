"""Data-parallel training that resumes: `torchrun --nproc-per-node 2 examples/distributed.py FILE`.

FILE is the checkpoint. Stop the run at any time, and start it again on another number of ranks.
`--way` chooses who filters and packs the documents:

- share: each host does it once, which is what a loader does by default.
- each: every rank does, for all ranks. The batches and checkpoints are those of `share`.
- shards: every rank does its own part, so it reads only that. The ranks must divide `SHARDS`.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import distributed

import feedline as fl

STEPS, GLOBAL_BATCH, LENGTH, VOCABULARY, SHARDS = 30, 12, 16, 50, 4


def tokenize(number: int) -> np.ndarray:
    """Stands for reading a document and tokenizing it."""
    return (number + np.arange(number % 40)) % VOCABULARY


def make_loader(way: str) -> fl.Loader:
    documents = fl.source(range(2000)).shuffle().repeat()
    # No sampler: each rank gets its share of every step.
    batch_size = GLOBAL_BATCH // distributed.get_world_size()
    if way == "shards":
        # A shard's batches are the same on every world size, so their size must be too.
        documents, batch_size = documents.sharding_filter(shards=SHARDS), GLOBAL_BATCH // SHARDS
    rows = documents.map(tokenize).filter(lambda tokens: len(tokens) > 3).pack(LENGTH)
    pipe = rows.batch(batch_size).collate().take(STEPS)
    return fl.Loader(pipe, workers=1, share=False if way == "each" else None, output="torch")


def save(checkpoint: Path, model, optimizer, loader: fl.Loader) -> None:
    # Without shards all ranks have the same state, and rank 0's alone would do.
    states = [None] * distributed.get_world_size()
    distributed.all_gather_object(states, loader.state_dict())
    if distributed.get_rank() == 0:
        unfinished = checkpoint.with_name(f"{checkpoint.name}.new")
        torch.save(
            [model.state_dict(), optimizer.state_dict(), fl.merge_states(states)], unfinished
        )
        unfinished.replace(checkpoint)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--way", choices=["each", "share", "shards"], default="share")
    options = parser.parse_args()

    distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(VOCABULARY, VOCABULARY))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.2)
    with make_loader(options.way) as loader:
        if options.checkpoint.exists():
            states = torch.load(options.checkpoint)
            for part, state in zip((model, optimizer, loader), states, strict=True):
                part.load_state_dict(state)
        for batch in loader:
            tokens = batch["tokens"]
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])
            loss.backward()
            optimizer.step()
            if loader.info.step % 10 == 9:
                save(options.checkpoint, model, optimizer, loader)
                if distributed.get_rank() == 0:
                    print(f"Step {loader.info.step}: loss {loss.item():.3f}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
