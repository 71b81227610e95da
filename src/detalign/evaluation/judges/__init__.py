"""Three kinds of judge behind one interface."""

from pathlib import Path

from detalign.config.judge import JudgeSettings
from detalign.evaluation.judges.base import Judge


def open_judge(settings: JudgeSettings, cache: Path) -> Judge:
    """Refuses a judge that cannot be loaded, without reading a model's weights. All ranks must call it."""
    if settings.function:
        from detalign.evaluation.judges.function import FunctionJudge

        return FunctionJudge(settings.function)
    if settings.endpoint:
        from detalign.evaluation.judges.endpoint import EndpointJudge

        return EndpointJudge(settings)
    from detalign.evaluation.judges.reward_model import RewardModelJudge

    return RewardModelJudge(settings.name, settings.trust_remote_code, cache)
