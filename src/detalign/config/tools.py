"""The tools that a model may call while it answers."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, PositiveFloat, PositiveInt, model_validator

from detalign.config.base import Section
from detalign.config.judge import JudgeSettings
from detalign.config.roles import MAY_CHANGE, PUBLIC, PUBLIC_NAME, UNCACHED
from detalign.config.user_code import FUNCTION_NAME

GET_REWARD = "get_reward"


def _as_list(given: Any) -> Any:
    return [given] if isinstance(given, str) else given or []


class ToolSettings(Section):
    """What the `on_policy` and `generation` sections and the commands' flags have in common."""

    tools: Annotated[list[str], BeforeValidator(_as_list), PUBLIC_NAME] = []
    """Functions that the model may call, each as `tools.py:name`. They are TRL's `tools`."""
    environment: Annotated[str | None, PUBLIC_NAME] = None
    """A class whose methods are tools, as `env.py:Name`. It is TRL's `environment_factory`."""
    max_turns: Annotated[PositiveInt | None, PUBLIC] = None
    """The most assistant turns in an answer with tools. By default only `max_new_tokens` limits them."""
    tool_timeout: Annotated[PositiveFloat, MAY_CHANGE | PUBLIC] = 60.0
    """Seconds for one call of a tool, or of an environment's `reset` or `get_reward`."""
    tool_concurrency: Annotated[PositiveInt | None, MAY_CHANGE | PUBLIC | UNCACHED] = None
    """Calls at once. Default: 32. At 1 they run in the main thread, for tools that are not thread-safe."""

    @model_validator(mode="after")
    def _names_code(self) -> Self:
        for name in self.tool_code:
            if not FUNCTION_NAME.fullmatch(name):
                raise ValueError(f"`{name}` names no function or class. Write `file.py:name` or `package.module:name`.")
        changed = [key for key, field in ToolSettings.model_fields.items() if getattr(self, key) != field.default]
        if changed and not self.tool_code:
            raise ValueError(f"`{changed[0]}` has no effect without `tools` or `environment`. Name one, or remove it.")
        return self

    @property
    def tool_code(self) -> list[str]:
        """The names of the tools and of the environment. It is empty if the model answers without tools."""
        return [*self.tools, *filter(None, [self.environment])]

    @property
    def tool_values(self) -> dict[str, Any]:
        """These settings alone, without the others of their section."""
        return {key: getattr(self, key) for key in ToolSettings.model_fields}

    @property
    def environment_judge(self) -> JudgeSettings | None:
        """The judge that stands for the environment's own reward, should it have one."""
        return JudgeSettings(function=f"{self.environment}.{GET_REWARD}") if self.environment else None
