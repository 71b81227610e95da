"""Keeping credentials out of logs, run folders, checkpoints and reports."""

import functools
import os
import re
from collections.abc import Iterator
from typing import Any

MASK = "********"
VARIABLE_NAME = re.compile(r"[A-Z_][A-Z0-9_]*")

# `eos_token` and `max_tokens_per_batch` are not credentials, so a lower-case "token" counts only under known names.
_SECRET_NAME = re.compile(
    r"(?i:password|passwd|secret|(api|access|private|account|subscription|functions)[-_]?key|credential"
    r"|connection_string|identitytoken|authorization|^(auth|token|cookie)$"
    r"|(^|[-_])(hf|hub|auth|access|api|bearer|id|refresh|sas|security|session|user)[-_]?token$)"
    r"|(^|_)(TOKEN|KEY|PASS|PAT)(_|$)"
)
_SECRET_SHAPE = re.compile(
    r"\b(hf|gsk|gh[opsu])_[A-Za-z0-9]{30,}\b|\bsk-[\w-]{0,200}[A-Za-z0-9]{20}[\w-]*|\bAIza[\w-]{35}\b"
    r"|(?<=\bBearer )[\w.~+/=-]{16,}|(?P<login>(?<=://)[^/\s]+(?=@))"
)
_VALUE = r"(?P<value>\"[^\"]*\"|'[^']*'|\S+)"
_NAMED_IN_TEXT = [
    re.compile(r"[?&](?P<name>[\w-]+)=(?P<value>[^&\s]+)"),  # a URL's query
    re.compile(rf"\b(?P<name>[A-Za-z_]\w*)={_VALUE}"),
    re.compile(rf"(?<!\S)--(?P<name>[\w-]+)[= ](?!-){_VALUE}"),
    re.compile(r"(?P<quote>[\"'])(?P<name>[\w-]+)(?P=quote): *[\"'](?P<value>[^\"']+)"),  # JSON as text
]
_SECRET_IN_QUERY = re.compile(r"(?i)key|sig|.*signature")
_PATH = re.compile(r"(?![A-Za-z0-9+/]{40}$)[~.]*/.*")  # a key of AWS may begin with a slash
_NO_CREDENTIAL = re.compile(rf"(?i)\d{{0,5}}|true|false|yes|no|on|off|none|empty|\$[({{a-z_].*|{re.escape(MASK)}")
_HOLDS_NO_CREDENTIAL = re.compile(
    r"([sS]ecret(KeyRef|Ref|Name)|\.imagePullSecrets|\.volumes\.(.*\.)?secret|\.(where|columns))$"
)
"""Kubernetes' references to a secret, and the names of a dataset's columns."""
_SHORTEST_SECRET = 8

_remembered: set[str] = set()
_names_a_secret = functools.cache(_SECRET_NAME.search)  # asked of each environment variable, for each text


def remember(secret: str) -> str:
    """`redact_text` masks it from now on."""
    _remembered.update({secret, secret.removeprefix("Bearer ")})
    return secret


def redact_text(text: str) -> str:
    """Masks the values of secret environment variables, of settings seen by `redact`, and what has a key's shape."""
    known = _remembered | {value for name, value in os.environ.items() if _names_a_secret(name)}
    for secret in sorted(known, key=len, reverse=True):
        # The value of a variable such as HF_TOKEN_PATH is a path, and one such as DET_TOKEN_TTL is short.
        if len(secret) >= _SHORTEST_SECRET and not _PATH.fullmatch(secret):
            text = text.replace(secret, MASK)
    return _SECRET_SHAPE.sub(MASK, text)


def redact(value: Any, name: str = "") -> Any:
    """A copy of nested settings with each credential masked. `redact_text` masks those values from then on."""
    if isinstance(value, dict):
        return {key: redact(item, _name_of(key, value, name)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact(item, name) for item in value]
    if _is_named_a_secret(value, name):
        remember(str(value))
        return MASK
    if not isinstance(value, str):
        return value
    for secret in list(_secrets_named_in(value)):
        value = value.replace(secret[0], secret[0][: secret.start("value") - secret.start()] + MASK)
        remember(secret["value"].strip("'\""))
    return redact_text(value)


def _name_of(key: Any, section: dict[Any, Any], above: str) -> str:
    """The name that says whether a value is secret. Kubernetes writes a variable as {name: ..., value: ...}."""
    if _SECRET_NAME.search(above):
        return above
    return str(section.get("name", key) if key == "value" else key)


def _is_named_a_secret(value: Any, name: str) -> bool:
    if isinstance(value, str):
        return bool(_SECRET_NAME.search(name)) and not (name.endswith("_env") and VARIABLE_NAME.fullmatch(value))
    return type(value) is int and value >= 100_000 and bool(_SECRET_NAME.search(name))  # YAML read it as a number


def _secrets_named_in(text: str) -> Iterator[re.Match[str]]:
    for pattern in _NAMED_IN_TEXT:
        position, is_query = 0, pattern is _NAMED_IN_TEXT[0]
        while match := pattern.search(text, position):
            name = match["name"]
            if _is_named_a_secret(match["value"], name) or (is_query and _SECRET_IN_QUERY.fullmatch(name)):
                position = match.end()
                yield match
            else:
                position = match.start("value")  # it may hold one, as `--export=ALL,HF_TOKEN=...` does


def credentials_in(value: Any, name: str = "", place: str = "") -> Iterator[str]:
    """The place of each credential in nested settings.

    `redact` masks on suspicion. This passes over a path, a switch, `$NAME`, and the name of a Kubernetes secret.
    """
    if isinstance(value, dict):
        for key, item in value.items():
            if not _HOLDS_NO_CREDENTIAL.search(below := f"{place}.{key}".lstrip(".")):
                yield from credentials_in(item, _name_of(key, value, name), below)
    elif isinstance(value, list):
        for item in value:
            yield from credentials_in(item, name, place)
    elif any(not (_PATH.fullmatch(one) or _NO_CREDENTIAL.fullmatch(one)) for one in _suspects(value, name)):
        yield place


def _suspects(value: Any, name: str) -> Iterator[str]:
    if _is_named_a_secret(value, name):
        yield str(value)
    elif isinstance(value, str):
        yield from (match["value"].strip("'\"") for match in _secrets_named_in(value))
        for match in _SECRET_SHAPE.finditer(value):
            # Before the @ of a URL, a short word with no password is the name of a user or of a container.
            user, colon, password = match[0].partition(":")
            if not match["login"] or colon or (len(user) >= 20 and "http" in value):
                yield password if match["login"] and colon else match[0]
