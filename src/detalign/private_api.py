"""Every use of another library's private names. tests/test_private_api.py fails when one of them moves.

Each function imports its library when it is called.
"""

from collections.abc import Callable
from typing import Any


def decay_parameter_names(model: Any) -> set[str]:
    """The parameters to which transformers applies weight decay. The method reads nothing from its Trainer."""
    from transformers import Trainer

    return set(Trainer.get_decay_parameter_names(None, model))


def hide_tensor_parallelism(model: Any) -> None:
    """The model splits its own matrices. Libraries that saw its `tp_size` would split or gather them again."""
    model._tp_size = None


def file_if_any(model: str, name: str, revision: str | None) -> str | None:
    """The local path of one file of a model, or None if it has no such file."""
    from transformers.utils import cached_file

    return cached_file(model, name, revision=revision, _raise_exceptions_for_missing_entries=False)


def sequence_all_to_all() -> Callable[..., Any]:
    """DeepSpeed Ulysses' exchange between ranks, with its backward pass."""
    from deepspeed.sequence.layer import _SeqAllToAll

    return _SeqAllToAll.apply


def skip_deepspeed_op_probe() -> None:
    """DeepSpeed would probe all its ops, for seconds, only to decide on a two-minute compile for CPU ranks."""
    import deepspeed

    deepspeed.ops.__compatible_ops__ = {}
