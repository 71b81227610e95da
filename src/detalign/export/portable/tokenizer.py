"""Tokenizer files that keep the publisher's, and that transformers 4.57 opens.

transformers 5 builds a tokenizer's rules from its class, whatever tokenizer.json says, and saves what it built. It also
writes names that version 4 does not know.
"""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer

from detalign.common.files import read_json, write_atomically
from detalign.common.terminal import notice

Files = dict[str, bytes]

CONFIG, RULES = "tokenizer_config.json", "tokenizer.json"
_VOCABULARIES = ("vocab.json", "merges.txt", "vocab.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
# These repeat the config, and some readers prefer them to it.
_REPEATS = ("special_tokens_map.json", "added_tokens.json")
_PROCESSOR_TEMPLATE, _TEMPLATE = "chat_template.json", "chat_template.jinja"
FILES = (CONFIG, RULES, *_VOCABULARIES, *_REPEATS, _PROCESSOR_TEMPLATE, _TEMPLATE)

_GENERIC = "PreTrainedTokenizerFast"
"""The class that both versions know, and that takes tokenizer.json as it stands."""
_LOCAL_KEYS = ("backend", "is_local", "local_files_only", "name_or_path", "model_specific_special_tokens")
_PRIVATE_KEYS = ("cache_dir", "token", "use_auth_token")  # arguments of `from_pretrained`, which old versions saved
_MARKERS_TRIED = 20
_ODD_TEXT = "Steps:\n\n1. Add  12345 and\t6.5e7!\r\n\n  We're DONE'S (x_y/z) café e\u0301 नमस्ते 你好，世界 🙂🙂   \n"  # noqa: RUF001


def portable_tokenizer(saved: Files, published: Files) -> Files:
    """`saved` is what transformers 5 wrote. The publisher's files are used if they hold the same vocabulary."""
    if CONFIG not in saved:
        return saved
    ours = json.loads(saved[CONFIG])
    if RULES not in saved:
        return saved | {CONFIG: _as_json(_with_old_names(ours))}
    rules = json.loads(saved[RULES])
    theirs = json.loads(published[RULES]) if RULES in published else rules
    if not _extends(rules, theirs):
        published, theirs = saved, rules
    stated = json.loads(published.get(CONFIG, "{}"))
    files = saved | {name: published[name] for name in (RULES, *_VOCABULARIES) if name in published}

    added = {str(token["id"]): token for token in rules["added_tokens"]}
    in_rules = {str(token["id"]) for token in theirs["added_tokens"]}
    config = _with_old_names((stated or ours) | _changed_tokens(stated, ours))
    if added.keys() - in_rules - stated.get("added_tokens_decoder", {}).keys():
        new = [token for key, token in added.items() if key not in in_rules]
        files[RULES] = _as_json(theirs | {"added_tokens": theirs["added_tokens"] + new})
        # llama.cpp takes the added tokens of a SentencePiece model from here.
        config["added_tokens_decoder"] = {
            key: {name: value for name, value in token.items() if name != "id"} for key, token in added.items()
        }
    # An adapter has no config.json, by which transformers corrects a class that the publisher named wrongly.
    used = _with_old_names(ours).get("tokenizer_class", _GENERIC)
    if used.removesuffix("Fast") != (config.get("tokenizer_class") or "").removesuffix("Fast"):
        config = _with_old_names(config | {"tokenizer_class": ours.get("tokenizer_class", _GENERIC)})
    template = saved[_TEMPLATE].decode() if _TEMPLATE in saved else None
    if template is not None and config.get("chat_template", template) != template:
        del config["chat_template"]
    if json.loads(published.get(_PROCESSOR_TEMPLATE, "{}")).get("chat_template", "") == template:
        files[_PROCESSOR_TEMPLATE] = published[_PROCESSOR_TEMPLATE]
    if config == stated:
        return files | {name: published[name] for name in (CONFIG, *_REPEATS) if name in published}
    return files | {CONFIG: _as_json(config)}


def _as_json(value: Any) -> bytes:
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode()


def _tokens(rules: dict[str, Any]) -> dict[int, str]:
    vocab = rules["model"]["vocab"]
    pairs = vocab.items() if isinstance(vocab, dict) else ((piece, id) for id, (piece, _) in enumerate(vocab))
    return {id: token for token, id in pairs} | {token["id"]: token["content"] for token in rules["added_tokens"]}


def _extends(ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    """Whether the two differ in added tokens at most."""
    known = _tokens(theirs)
    return _tokens(ours) == {token["id"]: token["content"] for token in ours["added_tokens"]} | known


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _changed_tokens(stated: dict[str, Any], ours: dict[str, Any]) -> dict[str, Any]:
    named = (key for key, token in ours.items() if key.endswith("_token") and isinstance(_content(token), str))
    changed = {key: ours[key] for key in named if _content(ours[key]) != _content(stated.get(key))}
    if not set(_extra_tokens(ours)) <= set(_extra_tokens(stated)):
        changed["additional_special_tokens"] = list(dict.fromkeys(_extra_tokens(stated) + _extra_tokens(ours)))
    return changed


def _extra_tokens(config: dict[str, Any]) -> list[str]:
    lists = (config.get(key) for key in ("additional_special_tokens", "extra_special_tokens"))
    return list(dict.fromkeys(_content(token) for tokens in lists if isinstance(tokens, list) for token in tokens))


def _with_old_names(config: dict[str, Any]) -> dict[str, Any]:
    old = {key: value for key, value in config.items() if key not in _LOCAL_KEYS}
    old = {key: value for key, value in old.items() if not (value and (key.endswith("_file") or key in _PRIVATE_KEYS))}
    if isinstance(old.get("extra_special_tokens"), list):  # version 4 has a map of named tokens there
        del old["extra_special_tokens"]
        old["additional_special_tokens"] = _extra_tokens(config)
    if named := config.get("model_specific_special_tokens"):
        old["extra_special_tokens"] = named
    if old.get("tokenizer_class") == "TokenizersBackend":
        old["tokenizer_class"] = _GENERIC
        old.setdefault("model_input_names", ["input_ids", "attention_mask"])  # version 4 would add token_type_ids
    return old


def pin_rules(folder: Path) -> None:
    """Where transformers 5 and tokenizer.json give different ids, makes every reader use that file."""
    if not ((folder / CONFIG).is_file() and (folder / RULES).is_file()):
        return
    config = read_json(folder / CONFIG)
    if "auto_map" in config:  # the model's own code decides
        return
    used, stated = AutoTokenizer.from_pretrained(folder, trust_remote_code=False), _rules_in(folder)

    def differs(tokenizer: Any, text: str) -> bool:
        return tokenizer.encode(text) != stated.encode(text).ids

    adds_bos = used.encode("a")[:1] == [used.bos_token_id]
    if config.get("add_bos_token", adds_bos) != adds_bos:  # version 4 and llama.cpp obey it, and version 5 does not
        config["add_bos_token"] = adds_bos
        write_atomically(folder / CONFIG, _as_json(config))
    markers = [token.content for token in stated.get_added_tokens_decoder().values() if token.special]
    chat = "".join(f"Hello there.{marker}How are you? {marker} Fine.\n" for marker in markers[:_MARKERS_TRIED])
    if not differs(used, chat + _ODD_TEXT):
        return
    defaults = {"model_input_names": used.model_input_names, "padding_side": used.padding_side}  # of the class
    generic = used.special_tokens_map | defaults | config | {"tokenizer_class": _GENERIC}
    write_atomically(folder / CONFIG, _as_json(generic))
    # In the first case every training example differed. In the second, the class follows from config.json.
    if differs(used, chat) or differs(AutoTokenizer.from_pretrained(folder, trust_remote_code=False), _ODD_TEXT):
        write_atomically(folder / RULES, used.backend_tokenizer.to_str(pretty=True))
        notice(f"transformers 5 does not follow the publisher's {RULES}, so this one has the rules used in training.")
    else:
        notice(
            f"This folder keeps the publisher's {RULES}, so every version of transformers reads it alike. In training, "
            "transformers 5 split some rare text differently. You need do nothing."
        )


def _rules_in(folder: Path) -> Tokenizer:
    rules = Tokenizer.from_file(str(folder / RULES))
    rules.no_padding()
    rules.no_truncation()
    return rules
