"""What the methods that train on the policy's own answers share."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, ClassVar, Self

from pydantic import model_validator

from detalign.config.answer_metrics import ANSWER_METRICS, JUDGE_METRICS
from detalign.config.generation import JUDGED_TOKENS
from detalign.config.hyperparameters import RowKind
from detalign.config.judge import JudgeSettings
from detalign.config.on_policy import OnPolicy
from detalign.config.roles import PUBLIC, UNCACHED
from detalign.config.searcher import Searcher
from detalign.config.sections import SWITCH
from detalign.methods.base import Method, Objective
from detalign.methods.records import Example, Rollout, RolloutGroup


class SamplingMethod(Method):
    """With `on_policy`, the policy answers each step's prompts, a judge scores, and the method makes the examples."""

    example_noun: ClassVar[str] = "an example"
    """What a prompt must give to be of use, for messages."""
    needs_sampling_logps: ClassVar[bool] = False
    """Whether each answer has the generator's log-probs of its tokens, as the array `sampling_logps`."""
    needs_judge: ClassVar[bool] = True
    """Whether it learns from the differences between the scores of a prompt's answers. If not, none is scored."""
    default_answers: ClassVar[int] = 4
    default_new_tokens: ClassVar[int] = JUDGED_TOKENS

    on_policy: Annotated[OnPolicy | None, SWITCH, PUBLIC | UNCACHED] = None
    """Trains on the model's own answers to the data's prompts."""

    @abstractmethod
    def examples_from(self, groups: Sequence[RolloutGroup]) -> list[list[Example]]:
        """For each prompt of a step, the examples to train on. There may be none, as when all scores tie."""

    @property
    def rollout_objective(self) -> Objective | None:
        """For a method that needs the models' scores to make its examples. It gives each roll-out its `stats`."""
        return None

    def reward(self, rollout: Rollout) -> float | None:
        assert self.on_policy
        penalty = 0 if rollout.stopped else self.on_policy.missing_eos_penalty
        return None if rollout.score is None else rollout.score - penalty

    def rewards_differ(self, group: RolloutGroup) -> bool:
        return len({self.reward(rollout) for rollout in group.rollouts} - {None}) > 1

    @model_validator(mode="after")
    def _complete_on_policy(self) -> Self:
        if not self.on_policy:
            return self
        if self.streaming:
            raise ValueError(
                "`on_policy` cannot stream its prompts. Take as many as it needs with `number_of_samples`."
            )
        if self.on_policy.tool_code and not self.generation.tool_code:
            self.generation = self.generation.model_copy(update=self.on_policy.tool_values)
        judge = (self.judge or self.on_policy.environment_judge) if self.needs_judge else None
        own = self.on_policy.with_defaults(judge, self.generation, self.default_answers, self.default_new_tokens)
        unused = ["pairs"] * (not self.ranks_pairs) + ["judge", "missing_eos_penalty"] * (not self.needs_judge)
        for key in unused:
            if getattr(own, key) != OnPolicy.model_fields[key].default:
                raise ValueError(f"`on_policy.{key}` has no effect on {self.title}. Remove it.")
        if self.needs_judge and not own.judge:
            raise ValueError(
                "`on_policy` needs a judge to rank its answers. Set `judge` to a reward model, a function or an "
                "endpoint."
            )
        if self.needs_judge and own.answers < 2:
            raise ValueError(
                "`on_policy.answers` is 1, and the model learns by comparing two answers to one prompt. Set it to 2 "
                "or more."
            )
        of_environment = self.needs_judge and self.generation.environment_judge
        self.judge = self.judge or self.on_policy.judge or of_environment or own.judge
        self.on_policy = own
        return self

    @property
    def sampled_answers(self) -> int:
        return self.on_policy.answers if self.on_policy else 0

    @property
    def training_judge(self) -> JudgeSettings | None:
        return self.on_policy.judge if self.on_policy else None

    @property
    def tool_code(self) -> list[str]:
        return super().tool_code + (self.on_policy.tool_code if self.on_policy else [])

    @property
    def row_kind(self) -> RowKind:
        return "prompts" if self.on_policy else super().row_kind

    @property
    def answers_prompts(self) -> bool:
        has_prompts = self.holds_out or bool(self.generation.datasets)
        return has_prompts if self.on_policy else super().answers_prompts

    @property
    def answer_limit(self) -> int | None:
        sampled = self.on_policy.max_new_tokens if self.on_policy else None
        return min(filter(None, (sampled, self.max_target_length)), default=None)

    @property
    def max_new_tokens(self) -> int:
        return self.generation.max_new_tokens or (self.on_policy and self.answer_limit) or super().max_new_tokens

    def warnings(self, searcher: Searcher) -> list[str]:
        if not self.on_policy or searcher.name == "single" or searcher.metric in self.answer_metrics:
            return []
        return [
            f"With `on_policy` each trial writes its own held-out answers, so `{searcher.metric}` does not compare "
            "between trials. Search on `eval_win_rate`, with `smaller_is_better: false`."
        ]

    def why_never_reported(self, metric: str) -> str | None:
        if self.on_policy and not self.answers_prompts and metric in ANSWER_METRICS | JUDGE_METRICS:
            return "With `eval_fraction: 0` there are no prompts for it. Hold some out, or set `generation.datasets`."
        return None
