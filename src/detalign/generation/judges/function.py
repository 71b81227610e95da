"""A Python function as the judge, called as TRL calls a reward function. It runs on rank 0."""

import copy
import functools
import inspect
import math
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from typing import Any

from detalign.common.errors import DetalignError, InputError
from detalign.common.secrets import redact
from detalign.config.user_code import describe_error, load_function
from detalign.generation import user_loop
from detalign.generation.judges.base import Response, Scored, ScoringJudge, TrainingProgress
from detalign.generation.judges.seeing import image_arguments
from detalign.generation.tools.completion import environments_of
from detalign.runtime.distributed import ranks

_SHOWN = 200
_AFTER_TRAINING = TrainingProgress(step=1_000_000, steps=1_000_000, epoch=1.0)
"""For all answers that are compared and not trained on, so that a reward with a schedule measures them alike."""
_STRINGS = (
    " The prompts are strings, so the completions are strings too, as in TRL. For a function that reads messages, as "
    'those of `trl.rewards` do, write each prompt as [{"role": "user", "content": ...}].'
)


class _WrongResult(Exception):
    pass


class FunctionJudge(ScoringJudge):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._was_called = False
        self.is_async = ranks.on_rank_zero(self._load)

    def _load(self) -> bool:
        self._function = load_function(self.name)
        defined = self._function.func if isinstance(self._function, functools.partial) else self._function
        self._needs_messages = str(getattr(defined, "__module__", "")).startswith("trl.rewards")
        return any(map(inspect.iscoroutinefunction, (defined, type(defined).__call__)))

    def _key(self, response: Response) -> Hashable:
        return super()._key(response), tuple(response.completion.ids)

    def score(self, responses: Sequence[Response]) -> list[float | None]:
        return self.score_in_training(responses, None).scores

    def score_in_training(self, responses: Sequence[Response], progress: TrainingProgress | None) -> Scored:
        return self.score_together([self], responses, progress)[0]

    @staticmethod
    def score_together(
        judges: Sequence["FunctionJudge"], responses: Sequence[Response], progress: TrainingProgress | None
    ) -> list[Scored]:
        """Several must all be async. They then wait at the same time, as in TRL."""
        columns = list(dict.fromkeys(column for response in responses for column in response.prompt.columns))

        def score_all() -> list[Scored]:
            calls = [judge.scoring_call(responses, columns, progress or _AFTER_TRAINING) for judge in judges]
            if len(calls) == 1:
                return [calls[0]()]
            with ThreadPool(len(calls)) as threads:  # each waits for its function, which runs on the one event loop
                return list(threads.imap(operator.call, calls))

        return ranks.on_rank_zero(score_all)

    def scoring_call(
        self, responses: Sequence[Response], columns: list[str], progress: TrainingProgress
    ) -> Callable[[], Scored]:
        if responses and not self._was_called:  # a later failure is no fault of the input, and must save the step
            self._check_arguments(self._arguments(responses[:1], columns, progress, Scored([])), columns)
            self._was_called = True
        return functools.partial(self._score, responses, columns, progress)

    def _score(self, responses: Sequence[Response], columns: list[str], progress: TrainingProgress) -> Scored:
        whole = Scored([None] * len(responses))
        for is_text in (True, False):  # a call holds one form, as a TRL dataset does
            if group := [index for index, response in enumerate(responses) if response.prompt.is_text == is_text]:
                found = self._call_or_explain([responses[index] for index in group], columns, progress)
                for index, score in zip(group, found.scores, strict=True):
                    whole.scores[index] = score
                for name, values in found.notes.items():
                    for index, value in zip(group, values, strict=False):
                        whole.notes.setdefault(name, [None] * len(responses))[index] = value
                for name, numbers in found.metrics.items():
                    whole.metrics.setdefault(name, []).extend(numbers)
        return whole

    def _check_arguments(self, given: Collection[str], columns: list[str]) -> None:
        for name, one in inspect.signature(self._function).parameters.items():
            if one.default is one.empty and one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD) and name not in given:
                raise InputError(
                    f"The judge {self.name} needs `{name}`, and the data has no such column. The columns are: "
                    f"{', '.join(map(str, columns)) or 'none beside the prompt'}. They keep their exact names, so read "
                    'one with a space in it from `**columns`, as `columns["My Name"]`.'
                )

    def _call_or_explain(self, responses: list[Response], columns: list[str], progress: TrainingProgress) -> Scored:
        try:
            return self._call(responses, columns, progress)
        except (Exception, SystemExit) as error:  # an exit with status 0 must not pass for success
            failure = error
        # Halving finds a prompt on which it fails alone, if there is one, in a few calls.
        suspects = responses
        while len(suspects) > 1:
            for half in (suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]):
                try:
                    self._call(half, columns, progress)
                except (Exception, SystemExit) as error:
                    suspects, failure = half, failure if isinstance(failure, _WrongResult) else error
                    break
            else:
                break
        what = str(failure) if isinstance(failure, _WrongResult) else f"raised {describe_error(failure)}"
        which = "the prompt" if len(suspects) == 1 else f"{len(suspects)} prompts, the first of them"
        prompt, answer = suspects[0].prompt, suspects[0].completion.whole
        hint = _STRINGS * (prompt.is_text and isinstance(failure, TypeError) and "string indices" in str(failure))
        raise DetalignError(
            f"The judge {self.name} {what}. It fails on {which} at {prompt.origin}: {prompt.text[-_SHOWN:]!r}, with "
            f"the answer {answer[:_SHOWN]!r}. The columns are: {', '.join(map(str, columns))}.{hint}"
        )

    def _arguments(
        self, responses: Sequence[Response], columns: list[str], progress: TrainingProgress, logged: Scored
    ) -> dict[str, Any]:
        """All that TRL gives to a reward function. What the function logs goes into `logged`."""
        from transformers import TrainerState

        def log_metric(name: str, value: float) -> None:
            logged.metrics.setdefault(str(name), []).append(float(value))

        def log_extra(column: str, values: Iterable[Any]) -> None:
            logged.notes.setdefault(str(column), []).extend(map(_as_note, values))

        is_text = responses[0].prompt.is_text and not self._needs_messages
        arguments: dict[str, Any] = {
            str(column): [response.prompt.columns.get(column) for response in responses]
            for column in columns
            if column not in ("prompt", "completion")
        }
        arguments |= {
            "prompts": [r.prompt.conversation.prompt[-1].text if is_text else r.prompt.messages for r in responses],
            "completions": [r.completion.whole if is_text else r.completion.messages for r in responses],
            "completion_ids": [response.completion.ids_with_results for response in responses],
        }
        needs_images = "images" in inspect.signature(self._function).parameters and "images" not in columns
        arguments = copy.deepcopy(arguments) | image_arguments([one.prompt for one in responses], needs_images)
        if environments := environments_of([response.completion for response in responses]):
            arguments["environments"] = environments
        return arguments | {
            "trainer_state": TrainerState(global_step=progress.step, max_steps=progress.steps, epoch=progress.epoch),
            "log_metric": log_metric,
            "log_extra": log_extra,
        }

    def _call(self, responses: list[Response], columns: list[str], progress: TrainingProgress) -> Scored:
        logged = Scored([])
        arguments = self._arguments(responses, columns, progress, logged)
        parameters = inspect.signature(self._function).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in parameters}
        result = self._function(**arguments)
        result = user_loop.result_of(result) if inspect.iscoroutine(result) else result
        return replace(logged, scores=_as_scores(result, len(responses)))


def _as_note(value: Any) -> Any:
    is_plain = value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else str(redact(value))


def _as_scores(result: Any, count: int) -> list[float | None]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple):
        raise _WrongResult(f"returned a {type(values).__name__}, and must return a list with a score for each answer")
    if len(values) != count:
        raise _WrongResult(f"returned {len(values)} scores for {count} answers, and must return one for each")
    for value in values:
        if value is not None and (not hasattr(value, "__float__") or math.isinf(value)):
            raise _WrongResult(f"returned {str(value)[:40]!r}, and a score must be a finite number or None")
    return [None if value is None or math.isnan(value) else float(value) for value in values]
