"""Three kinds of judge, and a weighted list of them, behind one interface."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from detalign.common.errors import BrokenJudgeError, InputError, UnavailableError
from detalign.config.judge import JudgeSettings
from detalign.generation.judges.identity import identity_of_sum, judge_identity

if TYPE_CHECKING:
    from detalign.generation.judges.base import Judge
    from detalign.generation.tools.toolbox import Toolbox


def open_judge(
    settings: JudgeSettings,
    cache: Path,
    has_worked: bool = False,
    use_cpu: bool = False,
    toolbox: Toolbox | None = None,
) -> Judge:
    """Refuses a judge that cannot be loaded, without reading a model's weights. All ranks must call it.

    If these settings have worked before, a server that does not answer is an outage, and not bad input. The own
    reward of the `toolbox`'s environment is added to the judge's score.
    """
    own = toolbox.settings.environment_judge if toolbox else None
    if toolbox and own and not toolbox.has_reward and own.function in (part.function for part in settings.parts):
        raise BrokenJudgeError(
            f"Nothing scores the answers: the environment {toolbox.settings.environment} has no `get_reward`. Add "
            "that method, or set `judge`."
        )
    try:
        return _open((toolbox and toolbox.with_own_reward(settings)) or settings, cache, has_worked, use_cpu, own)
    except InputError as error:
        raise BrokenJudgeError(str(error)) from None


def _open(settings: JudgeSettings, cache: Path, has_worked: bool, use_cpu: bool, own: JudgeSettings | None) -> Judge:
    from detalign.runtime.distributed import ranks

    judge: Judge
    if settings.sum:
        from detalign.generation.judges.weighted import WeightedJudge

        parts = [_open(part, cache, has_worked, use_cpu, own) for part in settings.sum]
        judge = WeightedJudge(settings.name, parts, settings.weights)
        judge.identity = identity_of_sum(settings, [part.identity for part in parts])
    elif settings.function:
        from detalign.generation.judges.environment import EnvironmentJudge
        from detalign.generation.judges.function import FunctionJudge

        judge = (EnvironmentJudge if own and own.function == settings.function else FunctionJudge)(settings.function)
        judge.identity = ranks.on_rank_zero(lambda: judge_identity(settings, cache))
    elif settings.endpoint:
        from detalign.generation.judges.endpoint import EndpointJudge

        judge = ranks.local_rank_zero_first(lambda: EndpointJudge(settings, cache))
        try:
            ranks.on_rank_zero(judge.check)
        except UnavailableError as error:
            if has_worked:
                raise
            raise InputError(f"{error} Check `endpoint`, and that the server is running.") from None
    else:
        from detalign.generation.judges.reward_model import RewardModelJudge

        judge = RewardModelJudge(settings, cache, use_cpu)
    judge.kind = settings.kind
    return judge
