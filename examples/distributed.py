"""Data-parallel training that resumes: `torchrun --nproc-per-node 2 examples/distributed.py FILE`.

FILE is the checkpoint. Stop the run at any time, and start it again on any number of ranks.
"""

import sys
from pathlib import Path

import numpy as np
import torch

import feedline as fl

EPOCHS, GLOBAL_BATCH = 3, 64


def main(checkpoint: Path) -> None:
    torch.distributed.init_process_group("gloo")
    points = np.random.default_rng(0).standard_normal((2000, 8), np.float32)
    pipe = fl.source((points, (points.sum(axis=1) > 0).astype(np.int64))).shuffle()
    # No sampler: each rank gets its share of every step.
    pipe = pipe.batch(GLOBAL_BATCH // torch.distributed.get_world_size(), last="drop").collate()

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    with fl.Loader(pipe, workers=1, seed=0, output="torch") as loader:
        parts, first_epoch = (model, optimizer, loader), 0
        if checkpoint.exists():
            first_epoch, *states = torch.load(checkpoint)
            for part, state in zip(parts, states, strict=True):
                part.load_state_dict(state)
        for epoch in range(first_epoch, EPOCHS):
            for inputs, labels in loader:
                optimizer.zero_grad()
                loss = torch.nn.functional.cross_entropy(model(inputs), labels)
                loss.backward()
                optimizer.step()
                # The loader's state is equal on all ranks, so one saves it.
                if loader.info.step % 10 == 9 and torch.distributed.get_rank() == 0:
                    unfinished = checkpoint.with_name(f"{checkpoint.name}.new")
                    torch.save([epoch, *(part.state_dict() for part in parts)], unfinished)
                    unfinished.replace(checkpoint)
                    print(f"Epoch {epoch}, step {loader.info.step}: loss {loss.item():.3f}")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
