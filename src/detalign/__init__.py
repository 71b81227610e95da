"""Align language models as Determined experiments."""

import importlib
from typing import TYPE_CHECKING, Any

from detalign.common.errors import DetalignError, InputError
from detalign.common.hub_kernels import keep_bitsandbytes_off_the_hub

if TYPE_CHECKING:
    from detalign.api.estimate.result import Estimate
    from detalign.api.estimate.run import estimate
    from detalign.api.evaluation import Evaluation, evaluate
    from detalign.api.generation import generate
    from detalign.api.runs import Run, Trial, open_run, run
    from detalign.api.scoring import score
    from detalign.methods.losses.policy import SampledAnswers
    from detalign.methods.losses.preference import Side
    from detalign.training.determined_callback import DeterminedCallback

__all__ = [
    "DetalignError",
    "DeterminedCallback",
    "Estimate",
    "Evaluation",
    "InputError",
    "Run",
    "SampledAnswers",
    "Side",
    "Trial",
    "estimate",
    "evaluate",
    "generate",
    "open_run",
    "run",
    "score",
]

# Imported on request, since most commands need none of them, and some import torch and transformers.
_MODULES = {
    **dict.fromkeys(("Evaluation", "evaluate"), "api.evaluation"),
    **dict.fromkeys(("Run", "Trial", "open_run", "run"), "api.runs"),
    "Estimate": "api.estimate.result",
    "estimate": "api.estimate.run",
    "generate": "api.generation",
    "score": "api.scoring",
    "SampledAnswers": "methods.losses.policy",
    "Side": "methods.losses.preference",
    "DeterminedCallback": "training.determined_callback",
}

keep_bitsandbytes_off_the_hub()


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
