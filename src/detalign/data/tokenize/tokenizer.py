"""Reads a tokenizer, and gives a trial's its template, its added tokens and its pad token."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from detalign.common.errors import InputError
from detalign.common.files import hash_value
from detalign.common.terminal import notice
from detalign.config.hyperparameters import Hyperparameters
from detalign.data.images.processor import Processor, processor_of, set_processor
from detalign.data.tokenize.template import ChatTemplate
from detalign.runtime import hub
from detalign.runtime.outages import input_error

_ESSENTIAL_FILES = ("tokenizer_config.json", "tokenizer.json", "chat_template.jinja")
CHATML_TOKENS = ["<|im_start|>", "<|im_end|>"]
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
PLAIN = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize + ':\\n' + message['content'] }}"
    "{{ (eos_token if message['role'] == 'assistant' else '') + '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)


def read_tokenizer(name: str, revision: str | None, trust_remote_code: bool) -> Any:
    """As it was published, in a folder or on the Hub."""
    from transformers import AutoTokenizer

    try:
        for file in _ESSENTIAL_FILES:  # in an outage, transformers would go on without those that it cannot get
            hub.file_if_any(name, file, revision)
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
        if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1 and not tokenizer.tokenize("a"):
            raise ValueError("It has no vocabulary.")
    except (InputError, OSError, ValueError) as error:
        message = f"Cannot load a tokenizer from {name}. Copy its files there. A trial can also set `tokenizer_name`."
        raise input_error(error, f"the tokenizer of {name}", f"{message} {error}") from None
    set_processor(tokenizer, Processor(name, revision, trust_remote_code))
    return tokenizer


def set_up(tokenizer: Any, hp: Hyperparameters) -> Any:
    """Changes `tokenizer` in place. One that was set up before stays as it is."""
    if tokenizer.eos_token is None and tokenizer.cls_token and tokenizer.sep_token:  # as BERT's
        tokenizer.bos_token, tokenizer.eos_token = tokenizer.cls_token, tokenizer.sep_token
    processor = replace(processor_of(tokenizer), kwargs=hp.processor_kwargs, offers_template=not hp.chat_template)
    set_processor(tokenizer, processor)
    may_add = hp.chat_tokens.add_chat_tokens if hp.chat_tokens else True
    wanted = list(hp.chat_tokens.special_tokens) if hp.chat_tokens else []
    if hp.chat_template not in (None, "chatml"):
        tokenizer.chat_template = _read_template(hp.chat_template or "")
        if hp.chat_tokens and not wanted:
            template = ChatTemplate(tokenizer)
            wanted = template.markers.findall(template.sample())
    elif hp.chat_template or not tokenizer.chat_template:
        has_tokens = all(token in tokenizer.get_added_vocab() for token in CHATML_TOKENS)
        chatml = hp.chat_template or has_tokens or (may_add and (hp.adds_chat_tokens or hp.chat_tokens))
        if not hp.chat_template:
            notice(f"{hp.model} has no chat template, so it gets {'ChatML' if chatml else 'a plain one'}.")
        tokenizer.chat_template = "{{ bos_token }}" * adds_bos(tokenizer) + (CHATML if chatml else PLAIN)
        wanted += CHATML_TOKENS if chatml else []
    if may_add and (new := [token for token in dict.fromkeys(wanted) if token not in tokenizer.get_added_vocab()]):
        tokenizer.add_special_tokens({"extra_special_tokens": new}, replace_extra_special_tokens=False)

    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    template = ChatTemplate(tokenizer)
    # transformers scores the last token that is not padding, so a reward model's texts must not end with the pad token.
    if tokenizer.pad_token is None or (
        hp.is_reward_model and tokenizer.pad_token in (tokenizer.eos_token, *template.stops())
    ):
        _set_own_pad(tokenizer, template.sample())
    return tokenizer


def _set_own_pad(tokenizer: Any, sample: str) -> None:
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    spare = [
        token for token in special if token not in (tokenizer.eos_token, tokenizer.bos_token) and token not in sample
    ]
    if spare:
        tokenizer.pad_token = max(spare, key=lambda token: ("pad" in token.lower(), token == tokenizer.unk_token))
    elif (
        tokenizer.pad_token is None or tokenizer.encode(sample, add_special_tokens=False)[-1] == tokenizer.pad_token_id
    ):
        tokenizer.add_special_tokens({"pad_token": "<|pad|>"})


def _read_template(path: str) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"`chat_template` must be `chatml` or a Jinja file in UTF-8, not {path[:200]}: {error}"
        ) from None


def adds_bos(tokenizer: Any) -> bool:
    return tokenizer.bos_token_id is not None and tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]


def stop_token_ids(tokenizer: Any) -> list[int]:
    """EOS, and the tokens with which the template ends a turn."""
    stops = ChatTemplate(tokenizer).stops() if tokenizer.chat_template else []
    added = tokenizer.get_added_vocab()
    ids = [tokenizer.eos_token_id, *(added.get(stop) for stop in stops)]
    return [token for token in dict.fromkeys(ids) if token is not None]


def tokenizer_fingerprint(tokenizer: Any) -> str:
    """Changes with all that decides the ids, and not with where the tokenizer came from."""
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        tokenizer.encode("")  # clears the padding and truncation that an earlier call left in the backend
        rules = backend.to_str()
    else:
        rules = [type(tokenizer).__name__, tokenizer.get_vocab()]
    special = {name: token for name, token in tokenizer.special_tokens_map.items() if name != "pad_token"}
    switches = [getattr(tokenizer, name, False) for name in ("split_special_tokens", "sanitize_control_tokens")]
    return hash_value([rules, tokenizer.chat_template, special, switches])
