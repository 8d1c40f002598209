"""Feedline: a data loader whose batches never change with the worker count, a crash or a resume.

The public interface is the `__all__` of this module, of the modules that it names there, and of
`feedline.accelerate`, `.decoding`, `.ray`, `.torch` and `.transformers`.
"""

from typing import TYPE_CHECKING

from feedline import lazy

if TYPE_CHECKING:
    from feedline import audio, batchify, datasets, iterators, registry, transforms, video, vision
    from feedline.client.loader import Loader
    from feedline.columns.kinds import Ragged
    from feedline.datasets.any_data import source
    from feedline.errors import (
        ArgumentError,
        BatchError,
        DataError,
        FeedlineError,
        FeedlineWarning,
        SampleError,
        StateError,
    )
    from feedline.example import Example
    from feedline.graph.origins import Origin
    from feedline.graph.user_context import context, per_worker
    from feedline.ops.grouping import Reducer
    from feedline.pipes.dataset import Dataset
    from feedline.pipes.pipe import Pipe, functional_datapipe, mix
    from feedline.protocol.errors import ServiceError
    from feedline.state.checkpoint import merge_states
else:
    __getattr__, __dir__ = lazy.exports(
        __name__,
        {
            "client.loader": ["Loader"],
            "columns.kinds": ["Ragged"],
            "state.checkpoint": ["merge_states"],
            "datasets.any_data": ["source"],
            "errors": [
                "ArgumentError",
                "BatchError",
                "DataError",
                "FeedlineError",
                "FeedlineWarning",
                "SampleError",
                "StateError",
            ],
            "example": ["Example"],
            "graph.origins": ["Origin"],
            "graph.user_context": ["context", "per_worker"],
            "ops.grouping": ["Reducer"],
            "pipes.dataset": ["Dataset"],
            "pipes.pipe": ["Pipe", "functional_datapipe", "mix"],
            "protocol.errors": ["ServiceError"],
        },
        modules=[
            "audio",
            "batchify",
            "datasets",
            "decoding",
            "errors",
            "iterators",
            "registry",
            "transforms",
            "video",
            "vision",
        ],
    )

__all__ = [
    "ArgumentError",
    "BatchError",
    "DataError",
    "Dataset",
    "Example",
    "FeedlineError",
    "FeedlineWarning",
    "Loader",
    "Origin",
    "Pipe",
    "Ragged",
    "Reducer",
    "SampleError",
    "ServiceError",
    "StateError",
    "audio",
    "batchify",
    "context",
    "datasets",
    "functional_datapipe",
    "iterators",
    "merge_states",
    "mix",
    "per_worker",
    "registry",
    "source",
    "transforms",
    "video",
    "vision",
]
