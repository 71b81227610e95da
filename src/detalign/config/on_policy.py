"""The `on_policy` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import NonNegativeFloat, model_validator

from detalign.config.generation import Generation, SamplingSettings
from detalign.config.judge import JudgeSettings
from detalign.config.limits import AnswerCount
from detalign.config.migration import advice
from detalign.config.roles import JUDGING, MAY_CHANGE, PUBLIC
from detalign.config.server import ServerSettings
from detalign.config.tools import ToolSettings

_AS_IN_VALIDATION = ("temperature", "top_p")


class OnPolicy(ToolSettings, SamplingSettings):
    """`max_new_tokens`, `temperature` and `top_p` are by default those of `generation`."""

    answers: Annotated[AnswerCount, PUBLIC] = 4
    """Answers to each prompt, up to 256. The default is 8 for GRPO, and 1 for distillation."""
    pairs: Annotated[Literal["best_worst", "all"], PUBLIC] = "best_worst"
    """For DPO: one pair for each prompt, or every pair of different scores."""
    missing_eos_penalty: Annotated[NonNegativeFloat, PUBLIC] = 0.0
    """Subtracted from the score of an answer that was cut off."""
    judge: Annotated[JudgeSettings | None, JUDGING | PUBLIC] = None
    """Ranks the answers in training. Default: the experiment's `judge`."""
    server: Annotated[ServerSettings | None, MAY_CHANGE] = None
    """A vLLM server that samples the answers. Default: the trial's own devices do."""

    @classmethod
    def explain_unknown(cls, key: str) -> str:
        return advice(key) or super().explain_unknown(key)

    @model_validator(mode="before")
    @classmethod
    def _null_is_not_given(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None or key not in _AS_IN_VALIDATION}

    @model_validator(mode="after")
    def _overlaps_single_turns(self) -> Self:
        if self.server and self.server.overlap and self.tool_code:
            raise ValueError(
                "`server.overlap` cannot be used with tools, since the trial runs them between an answer's turns. "
                "Remove it."
            )
        return self

    def with_defaults(self, judge: JudgeSettings | None, generation: Generation, answers: int, tokens: int) -> Self:
        """What is not given is as in validation, or else the method's own `answers` and `tokens`."""
        taken = {key: getattr(generation, key) for key in _AS_IN_VALIDATION if key not in self.model_fields_set}
        for key, value in taken.items():
            if not value:
                raise ValueError(f"at {key} 0 all answers to a prompt are the same. Set `on_policy.{key}` above 0.")
        taken["answers"] = self.answers if "answers" in self.model_fields_set else answers
        taken["max_new_tokens"] = self.max_new_tokens or generation.max_new_tokens or tokens
        return self.model_copy(update=taken | {"judge": self.judge or judge})
