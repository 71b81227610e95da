"""A loss from the user's own file, held to what the training loop needs of it."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from detalign.common.errors import DetalignError, InputError
from detalign.config.answer_metrics import is_built_in
from detalign.config.metrics import Metric
from detalign.config.user_code import describe_error, load_function

if TYPE_CHECKING:
    from torch import Tensor


class UserLoss:
    def __init__(
        self, name: str, arguments: Sequence[str], noun: str, kwargs: Mapping[str, Any], built_in: Sequence[Metric]
    ) -> None:
        """Imports the file. It is called with `arguments` and the settings, and `noun` is what an example is called."""
        self.name, self._noun, self._kwargs, self._built_in = name, noun, kwargs, built_in
        self._function = load_function(name)
        self._metric_names: list[str] | None = None
        signature = inspect.signature(getattr(self._function, "forward", self._function))
        try:
            signature.bind(*arguments, "settings", **kwargs)
        except TypeError as error:
            expected = ", ".join([*arguments, "settings", *(f"{key}=..." for key in kwargs)])
            raise InputError(
                f"The loss {name} takes {signature}, and is called with ({expected}): {error}. "
                "Arguments after the settings come from `loss_kwargs`."
            ) from None

    def __call__(self, arguments: Sequence[Any], like: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss in the shape of `like`, which has a row an example, and each metric with one value a row."""
        try:
            result = self._function(*arguments, **self._kwargs)
        except Exception as error:
            if "out of memory" in str(error):
                raise
            raise DetalignError(f"The loss {self.name} raised {describe_error(error)}.") from None
        has_metrics = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
        loss, metrics = result if has_metrics else (result, {})
        if not (isinstance(loss, type(like)) and loss.shape == like.shape):
            each = self._noun if like.ndim == 1 else "token"
            raise InputError(
                f"The loss {self.name} returned {_described(loss)}. Expected a tensor of shape {list(like.shape)}, "
                f"with one loss for each {each} of the micro-batch and no mean over them, or that and a dict of "
                "metrics."
            )
        if like.requires_grad and not loss.requires_grad:
            raise InputError(
                f"The loss {self.name} has no gradient. Compute it from the policy's log-probs, not detached."
            )
        self._check_names(sorted(map(str, metrics)))
        rows = like.new_empty(len(like))
        return loss, {str(name): self._per_example(name, metrics[name], rows) for name in sorted(metrics, key=str)}

    def _check_names(self, names: list[str]) -> None:
        if taken := [name for name in names if is_built_in(name, self._built_in)]:
            raise InputError(f"The loss {self.name} returns the metric `{taken[0]}`, which is built in. Rename it.")
        if self._metric_names not in (None, names):
            raise InputError(
                f"The loss {self.name} returned the metrics {self._metric_names}, and then {names}. "
                "Return the same ones from every call."
            )
        self._metric_names = names

    def _per_example(self, name: str, value: Any, like: Tensor) -> Tensor:
        if isinstance(value, int | float):
            return like.new_full(like.shape, value)
        if isinstance(value, type(like)) and value.shape in ((), like.shape):
            return value.detach().to(like).expand(like.shape)
        raise InputError(
            f"The loss {self.name} returned {_described(value)} as its metric `{name}`. Expected a number, or a "
            f"tensor of shape {list(like.shape)} with one value for each {self._noun}."
        )


def _described(value: Any) -> str:
    shape = f" of shape {list(value.shape)}" if hasattr(value, "shape") else ""
    return "None" if value is None else f"a {type(value).__name__}{shape}"
