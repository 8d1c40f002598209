"""Fine-tuning SmolLM2 on packed conversations with TRL: `python examples/fine_tuning.py OUTPUT`.

Run it again to go on from the last checkpoint, also under `torchrun` on 2 or 4 ranks. Each update
has the rows that it would have had in an unbroken run.
"""

import os
import sys

import torch
from transformers import AutoModelForCausalLM
from transformers.trainer_utils import get_last_checkpoint
from trl import SFTConfig

import feedline as fl
from feedline.trl import SFTTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS_AN_UPDATE = 4


def conversation(number: int) -> dict[str, list[dict[str, str]]]:
    """Stands in for a row of `fl.datasets.JSONLines("chats/*.jsonl")`."""
    turns = [
        ("system", "Answer like a pirate."),
        ("user", f"What is {number} plus {number % 7}?"),
        ("assistant", "Arr" + ", matey" * (number % 3) + f"! That be {number + number % 7}."),
    ]
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def fine_tune(output: str) -> None:
    train, held_out = fl.source(range(32)).map(conversation).random_split([28, 4])
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    # Only the last layer learns, so that a CPU will do.
    model.requires_grad_(False).model.layers[-1].requires_grad_(True)
    has_gpu = torch.cuda.is_available()
    config = SFTConfig(
        output,
        assistant_only_loss=True,
        packing=True,
        max_length=96,
        num_train_epochs=1,
        per_device_train_batch_size=ROWS_AN_UPDATE // int(os.environ.get("WORLD_SIZE", 1)),
        dataloader_num_workers=1,
        learning_rate=1e-3,
        save_steps=2,
        save_total_limit=1,
        gradient_checkpointing=False,
        use_cpu=not has_gpu,
        bf16=has_gpu,
        report_to=[],
    )
    trainer = SFTTrainer(model, config, train_dataset=train, eval_dataset=held_out)
    trainer.train(get_last_checkpoint(output))
    loss = trainer.evaluate()["eval_loss"]
    if trainer.is_world_process_zero():
        print(f"{trainer.state.global_step} updates, held-out loss {loss:.3f}")


if __name__ == "__main__":
    fine_tune(sys.argv[1] if len(sys.argv) > 1 else "fine-tuned")
