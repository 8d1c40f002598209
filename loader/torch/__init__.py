"""`from feedline.torch import DataLoader`: torch's DataLoader, on Feedline's service."""

from feedline import lazy

lazy.require("torch", "torch")

from feedline.torch.data_loader import DataLoader  # noqa: E402

__all__ = ["DataLoader"]
