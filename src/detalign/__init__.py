"""Align language models as Determined experiments."""

from typing import Any

from detalign.library_logs import drop_log

__all__ = ["DeterminedCallback"]

# PEFT imports bitsandbytes, which then reports an optional CPU kernel that detalign never uses.
drop_log("bitsandbytes.backends.cpu.ops", "Failed to load CPU gemm_4bit_forward")


def __getattr__(name: str) -> Any:
    # Only on request, since it imports torch and transformers, and most commands need neither.
    if name == "DeterminedCallback":
        from detalign.training.determined_callback import DeterminedCallback

        return DeterminedCallback
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
