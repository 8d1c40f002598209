"""Runs the example of fine-tuning, and notes each update's rows: EXAMPLE FOLDER first|resume."""

import json
import os
import runpy
import shutil
import sys
from pathlib import Path

from feedline.trl import SFTTrainer

EXAMPLE, FOLDER, PART = sys.argv[1], Path(sys.argv[2]), sys.argv[3]


def run(name, output, copied_step=None):
    def training_step(trainer, model, inputs, *arguments):
        if trainer.state.global_step == copied_step:  # what a kill at this moment would leave
            shutil.copytree(FOLDER / output, FOLDER / "broken", copy_function=os.link)
        rows = [inputs[field].tolist() for field in ("input_ids", "labels", "position_ids")]
        learned = [
            [token for token in zip(*row, strict=True) if token[1] != -100]
            for row in zip(*rows, strict=True)
        ]
        seen.setdefault(trainer.state.global_step, []).extend(learned)
        return super(SFTTrainer, trainer).training_step(model, inputs, *arguments)

    seen, SFTTrainer.training_step = {}, training_step
    runpy.run_path(EXAMPLE)["fine_tune"](str(FOLDER / output))
    (FOLDER / f"{name}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    if PART == "first":
        run("unbroken", "unbroken", copied_step=2)
        shutil.rmtree(FOLDER / "unbroken")
    else:
        run(f"resumed-{os.environ['RANK']}", "broken")
