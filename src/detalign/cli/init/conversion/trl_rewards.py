"""The rewards that a file for TRL's GRPO or RLOO names, as `judge`."""

from typing import Any

from detalign.cli.init.conversion.draft import Draft, names
from detalign.common.errors import InputError

_IN_TRL = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")
_OVERLONG = "get_soft_overlong_punishment"
_OVERLONG_FILE = f'''"""The reward that TRL's script calls `{_OVERLONG}`."""

from trl.rewards import {_OVERLONG}

soft_overlong_punishment = {_OVERLONG}(max_completion_len=1280, soft_punish_cache=256)
'''

_IN_OPEN_R1 = {
    "accuracy", "format", "reasoning_steps", "cosine", "repetition_penalty", "length", "code", "binary_code",
    "ioi_code", "cf_code", "code_format", "tag_count", "soft_overlong_punishment",
}  # fmt: skip
_OPEN_R1_OPTIONS = (
    "cosine_", "repetition_n_grams", "repetition_max_penalty", "code_", "parallel_code_exec_per_proc", "ioi_provider",
    "max_completion_len", "soft_punish_cache",
)  # fmt: skip
_OPEN_R1_FILE = '''"""The rewards of open-r1, made as its script makes them."""

from open_r1.configs import GRPOScriptArguments
from open_r1.rewards import get_reward_funcs


def _reward(name):
    (function,) = get_reward_funcs(GRPOScriptArguments(dataset_name="unused", reward_funcs=[name], **{options!r}))

    def on_messages(completions, **others):
        messages = [[{{"role": "assistant", "content": one}}] if isinstance(one, str) else one for one in completions]
        return function(completions=messages, **others)

    return on_messages


'''


def carry(draft: Draft) -> None:
    """The reward model comes first, as it does among TRL's weights."""
    model = draft.take("reward_model_name_or_path", str)
    judges: list[dict[str, Any]] = [{"reward_model": draft.path(model)}] if model else []
    judges += [{"function": name} for name in _functions(draft, names(draft.take("reward_funcs", str | list[str])))]
    if not judges:
        draft.to_do.append("The file names no reward. Set `judge` to the functions that your script gave the trainer.")
        draft.leave_out("reward_weights", "Give each judge in the list its `weight`.")
        judges = [{"function": "rewards.py:reward"}]
    weights = draft.take("reward_weights", list[float], [1] * len(judges))
    if len(weights) != len(judges):
        raise InputError(f"it has {len(weights)} `reward_weights` for {len(judges)} rewards. Give one for each.")
    listed = [
        judge.get("function", judge) if weight == 1 else judge | {"weight": weight}
        for judge, weight in zip(judges, weights, strict=True)
    ]
    draft.set("judge", listed[0] if weights == [1] else listed)


def _functions(draft: Draft, given: list[str]) -> list[str]:
    file = f"{draft.file.stem}_rewards.py"
    if given and set(given) <= _IN_OPEN_R1:
        # Its `max_completion_len` is not TRL's `max_completion_length`, which has been read by now.
        options = {key: draft.take(key, str | int | float) for key in list(draft.unread) if _is_open_r1_option(key)}
        lines = (f'{name} = _reward("{name}")\n' for name in dict.fromkeys(given))
        draft.files[file] = _OPEN_R1_FILE.format(options=options) + "".join(lines)
        draft.to_do.append(
            f"The rewards have open-r1's names, so {file} imports them from its package. Install that, or else name "
            "your own functions in `judge`."
        )
        return [f"{file}:{name}" for name in given]

    def function(name: str) -> str:
        module, _, own = name.rpartition(".")
        if name in _IN_TRL:
            draft.to_do += ["TRL's accuracy rewards need the package `math_verify`."] * ("accuracy" in name)
            return f"trl.rewards:{name}"
        if name == _OVERLONG:
            draft.files[file] = _OVERLONG_FILE
            return f"{file}:soft_overlong_punishment"
        if not module:
            draft.to_do.append(f"`{name}` is not one of TRL's rewards. In `judge`, name the file that defines it.")
            return f"rewards.py:{name}"
        # A module is imported from the working folder, so one that lies elsewhere is named by its file.
        source = f"{module.replace('.', '/')}.py"
        return f"{module if (found := draft.path(source)) == source else found}:{own}"

    return list(map(function, given))


def _is_open_r1_option(key: Any) -> bool:
    return str(key).isidentifier() and key.startswith(_OPEN_R1_OPTIONS)
