"""A user's tools and environments, called as TRL calls them. Rank 0 alone runs their code."""

import contextlib
import copy
import inspect
import linecache
import math
import random
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from detalign.common.errors import DetalignError, InputError, suggest
from detalign.common.files import hash_value
from detalign.common.secrets import redact_text
from detalign.common.terminal import notice, warn
from detalign.config.function_hash import hash_function
from detalign.config.judge import JudgeSettings
from detalign.config.tools import GET_REWARD, ToolSettings
from detalign.config.user_code import describe_error, load_function, load_object
from detalign.data.prompts import Prompt
from detalign.generation.tools.completion import EnvironmentLoan, ToolEvent, ToolResult
from detalign.generation.tools.running import CallRunner, ToolCall
from detalign.runtime.distributed import ranks

_CONCURRENCY = 32
_LONGEST_RESULT = 1_000_000
_WHOLE_PROCESS = re.compile(r"signal\.(signal|alarm|setitimer)|redirect_std\w+|sys\.stdout *=|chdir|sqlite3\.connect")
"""What fails in a thread, or silently mixes up calls that run at once."""


@dataclass(eq=False)
class ToolSession:
    """What one answer may call."""

    tools: dict[str, Callable[..., Any]]
    loan: EnvironmentLoan | None
    origin: str
    is_sound: bool = True
    """False once a call has timed out, since that may still be changing the environment."""


class Toolbox:
    """All ranks make each call with the same arguments, and all get the same result."""

    def __init__(self, settings: ToolSettings) -> None:
        """It refuses code that cannot be loaded, and a tool that has no schema."""
        self.settings = settings
        self._sessions: list[tuple[str | None, ToolSession]] = []
        self._idle: dict[str | None, list[Any]] = defaultdict(list)
        self._warned: set[str] = set()
        self._schemas, self.has_reward = ranks.on_rank_zero(self._load)

    @classmethod
    def of(cls, settings: ToolSettings | None) -> "Toolbox | None":
        return cls(settings) if settings and settings.tool_code else None

    def _load(self) -> tuple[dict[str | None, list[dict[str, Any]]], bool]:
        """The schemas by the environment's name, which is None unless there are several."""
        settings = self.settings
        self._functions = list(map(load_function, settings.tools))
        factory = load_object(settings.environment) if settings.environment else None
        self._factories = dict(factory) if isinstance(factory, Mapping) else {None: factory} if factory else {}
        probes = {name: self._build(name, InputError) for name in self._factories}
        tools = {name: self._tools_of(probe) for name, probe in (probes or {None: None}).items()}
        for name, probe in probes.items():
            self._idle[name].append(probe)
        called = [tool for own in tools.values() for tool in own]
        for probe in probes.values():
            called += [getattr(probe, name) for name in ("reset", GET_REWARD) if hasattr(probe, name)]
        in_main_thread = settings.tool_concurrency == 1 or (
            not settings.tool_concurrency and _needs_main_thread(called)
        )
        self._runner = CallRunner(settings.tool_timeout, settings.tool_concurrency or _CONCURRENCY, in_main_thread)
        has_reward = any(hasattr(type(probe), GET_REWARD) for probe in probes.values())
        return {name: _schemas(own) for name, own in tools.items()}, has_reward

    def _build(self, name: str | None, kind: type[DetalignError] = DetalignError) -> Any:
        try:
            instance = self._factories[name]()
        except (Exception, SystemExit) as error:
            raise kind(f"Cannot build the environment {self.settings.environment}: {describe_error(error)}") from None
        if not callable(getattr(instance, "reset", None)):
            raise InputError(f"The environment {self.settings.environment} has no `reset`. Add that method.")
        return instance

    def _tools_of(self, environment: Any) -> list[Callable[..., Any]]:
        names = (name for name, _ in inspect.getmembers(type(environment), inspect.isfunction))
        methods = [name for name in names if not name.startswith("_") and name not in ("reset", GET_REWARD)]
        return self._functions + [getattr(environment, name) for name in methods]

    def with_own_reward(self, judge: JudgeSettings | None) -> JudgeSettings | None:
        """As in TRL, an environment's own reward is added to the judge's score, unless the judge names it already."""
        own = self.settings.environment_judge
        if not (own and self.has_reward) or (judge and own.function in (part.function for part in judge.parts)):
            return judge
        if judge and judge.endpoint:
            notice(f"An endpoint gives no scores to add to, so {judge.name} judges without {own.name}.")
            return judge
        if not judge:
            return own
        parts = [part.model_dump(exclude_unset=True) for part in (*judge.parts, own)]
        return JudgeSettings.model_validate(parts).pinned_to(judge.pins)

    def offered_to(self, prompt: Prompt) -> Prompt:
        """The prompt with these tools in place of its row's. As in TRL, it and its answers are then messages."""
        if prompt.token_ids is not None or prompt.conversation.plain:
            raise InputError(f"{prompt.origin} is plain text or token ids, which take no tools. Give it as messages.")
        tools = self._schemas[self._environment_of(prompt)] or None
        return replace(prompt, conversation=replace(prompt.conversation, tools=tools), is_text=False)

    @property
    def has_several_environments(self) -> bool:
        return None not in self._schemas

    def _environment_of(self, prompt: Prompt) -> str | None:
        if not self.has_several_environments:
            return None
        if not isinstance(name := prompt.columns.get("environment"), str) or name not in self._schemas:
            raise InputError(
                f"{prompt.origin}: its column `environment` must name one of {self.settings.environment}, and is "
                f"{name!r}. {suggest(str(name), map(str, self._schemas))}"
            )
        return name

    def begin(self, prompts: Sequence[Prompt], seeds: Sequence[int]) -> list[str]:
        """Starts an answer for each prompt, and returns the observations. The earlier answers' environments end."""
        return ranks.on_rank_zero(lambda: self._begin(prompts, seeds))

    def _begin(self, prompts: Sequence[Prompt], seeds: Sequence[int]) -> list[str]:
        for name, session in reversed(self._sessions):
            if session.loan:
                self._idle[name] += [session.loan.instance] * session.is_sound
                session.loan.instance = None
        self._sessions, observations = [], []
        for prompt, seed in zip(prompts, seeds, strict=True):
            name, instance = self._environment_of(prompt), None
            if self._factories:
                instance = self._idle[name].pop() if self._idle[name] else self._build(name)
            tools = {tool.__name__: tool for tool in self._tools_of(instance)}
            session = ToolSession(tools, EnvironmentLoan(instance) if self._factories else None, prompt.origin)
            self._sessions.append((name, session))
            observations.append(self._reset(session, prompt, seed) if session.loan else "")
        return observations

    def _reset(self, session: ToolSession, prompt: Prompt, seed: int) -> str:
        assert session.loan
        row = {str(key): value for key, value in prompt.columns.items()} | {"prompt": prompt.messages}
        if self.has_several_environments:
            del row["environment"]
        call = ToolCall(session.loan.get().reset, copy.deepcopy(row), lambda seen: "" if seen is None else _text(seen))
        with _seeded(seed):
            self._runner.run([[call]])
        return self._value(call, session)

    def _value(self, call: ToolCall, session: ToolSession) -> Any:
        """Of a method that the model does not call, and whose failure it therefore cannot answer for."""
        if call.error:
            what = f"{call.error} Raise `tool_timeout`." if call.timed_out else describe_error(call.error)
            raise DetalignError(
                f"`{call.function.__name__}` of the environment {self.settings.environment} failed on "
                f"{session.origin}. {what}{_thread_advice(call.error)}"
            )
        return call.value

    def call(self, calls: Mapping[int, Sequence[dict[str, Any]]]) -> dict[int, list[ToolResult]]:
        """By each answer's index in `begin`, the results of its calls in their order."""
        return ranks.on_rank_zero(lambda: self._call(calls))

    def _call(self, calls: Mapping[int, Sequence[dict[str, Any]]]) -> dict[int, list[ToolResult]]:
        made: dict[int, list[tuple[str, ToolCall]]] = defaultdict(list)
        sequences = []
        for index, own in calls.items():
            tools, in_order = self._sessions[index][1].tools, list[ToolCall]()
            sequences.append(in_order)
            for asked in (one["function"] for one in own):
                tool = tools.get(name := asked["name"]) or _missing(name)
                made[index].append((name, call := ToolCall(tool, copy.deepcopy(asked["arguments"]), _text)))
                if call.is_async and tool in self._functions:
                    sequences.append([call])
                else:  # it may depend on what the call before it did
                    in_order.append(call)
        self._runner.run(sequences)
        return {index: [self._result(self._sessions[index][1], *one) for one in own] for index, own in made.items()}

    def _result(self, session: ToolSession, name: str, call: ToolCall) -> ToolResult:
        if isinstance(call.error, _NotText):
            raise InputError(f"The tool `{name}` failed on {session.origin}: {call.error}")
        session.is_sound &= not call.timed_out
        if call.error and name in session.tools and name not in self._warned:
            self._warned.add(name)
            what = call.error if call.timed_out else describe_error(call.error)
            warn(
                f"The tool `{name}` failed on {session.origin}: {str(what)[:500]}{_thread_advice(call.error)} The "
                "model gets the error as its result. Later failures are only counted."
            )
        found: dict[ToolEvent, Any] = {"failure": call.error, "timeout": call.timed_out, "print": call.printed}
        content = _text({"error": str(call.error)}) if call.error else call.value
        return ToolResult(name, content, [event for event, happened in found.items() if happened])

    def end(self) -> list[dict[str, Any]]:
        """For each answer, its environment and that one's own reward, as a ToolCompletion takes them."""
        rewards = ranks.on_rank_zero(self._rewards)
        loans = [session.loan for _, session in self._sessions] or [None] * len(rewards)
        return [{"reward": reward, "environment": loan} for reward, loan in zip(rewards, loans, strict=True)]

    def _rewards(self) -> list[float | None]:
        calls = {
            session: ToolCall(method, convert=_as_reward)
            for _, session in self._sessions
            if session.loan and (method := getattr(session.loan.get(), GET_REWARD, None))
        }
        self._runner.run([[call] for call in calls.values()])
        return [self._value(calls[session], session) if session in calls else None for _, session in self._sessions]


def tools_identity(settings: ToolSettings) -> str:
    """A hash of all that decides the tools' results. It runs none of the user's code."""
    return hash_value([list(map(hash_function, settings.tool_code)), settings.max_turns])


def _schemas(tools: list[Callable[..., Any]]) -> list[dict[str, Any]]:
    from transformers.utils import get_json_schema

    schemas = []
    for tool in tools:
        try:
            schemas.append(get_json_schema(tool))
        except Exception as error:
            raise InputError(
                f"The tool `{getattr(tool, '__qualname__', tool)}` has no schema: {str(error).rstrip('.')}. A tool "
                "needs a type hint for each argument, and a docstring that describes each under `Args:`."
                + " Start a method's name with _ if it is no tool."
                * inspect.ismethod(tool)
            ) from None
    if twice := [name for name, count in Counter(tool.__name__ for tool in tools).items() if count > 1]:
        raise InputError(f"Two tools are called `{twice[0]}`, so a model could not choose between them. Rename one.")
    return schemas


def _needs_main_thread(tools: list[Callable[..., Any]]) -> bool:
    """TRL calls tools one by one in the main thread, and those written for it may rely on that."""
    for file in dict.fromkeys(
        getattr(getattr(inspect.unwrap(tool), "__code__", None), "co_filename", "") for tool in tools
    ):
        if found := _WHOLE_PROCESS.search("".join(linecache.getlines(file))):
            notice(
                f"{file} uses `{found[0]}`, which is not safe in threads, so tools that are not async run one at a "
                "time. `tool_concurrency` overrides this."
            )
            return True
    return False


def _thread_advice(error: BaseException) -> str:
    return " If it cannot run in a thread, set `tool_concurrency: 1`." * ("thread" in str(error).lower())


def _missing(name: str) -> Callable[..., Any]:
    def tool(**arguments: Any) -> None:
        raise ValueError(f"Tool {name} not found.")

    return tool


class _NotText(Exception):
    pass


def _text(result: Any) -> str:
    """It is stored and shown, so it must be valid Unicode and hold no secret."""
    if isinstance(result, list) and result and all(isinstance(part, dict) for part in result):
        kinds = {str(part.get("type")) for part in result}
        if any(part.get("type") == "image" and "image" in part for part in result):
            raise _NotText("it returned an image, and a model can only be given text in the middle of its answer.")
        if kinds == {"text"} and all("text" in part for part in result):
            result = "".join(str(part["text"]) for part in result)
    return redact_text(str(result)[:_LONGEST_RESULT]).encode(errors="replace").decode()


def _as_reward(value: Any) -> float | None:
    if value is not None and (not hasattr(value, "__float__") or math.isinf(value)):
        raise ValueError(f"it returned {str(value)[:40]!r}, and a reward must be a finite number or None")
    return None if value is None or math.isnan(value) else float(value)


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """So a `reset` that draws its task gives the same one to all of a prompt's answers, and on a resume."""
    states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
