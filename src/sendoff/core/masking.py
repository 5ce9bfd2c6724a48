"""Replaces sensitive values in JSON text. PostgreSQL repeats `Masker.mask_json` in history.sql.

A value is sensitive if its name matches SENSITIVE_NAME_PATTERN or is one that its task declares,
at any depth and in any case. An array element's name is the array's and its index, as in "args.1".
The password of a URL is sensitive in any value.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from json import dumps
from urllib.parse import unquote

from msgspec import DecodeError, Raw, json
from msgspec.structs import replace

from sendoff.core.failure_callbacks import SENSITIVE_NAMES_KEY, SENSITIVE_PAYLOAD_KEYS
from sendoff.core.message import decode_message, is_message
from sendoff.core.secret_forms import list_quoted_forms
from sendoff.core.text import MASK, mask_secrets

# history.sql repeats this pattern.
SENSITIVE_NAME_PATTERN = (
    r"passw(or)?d|passphrase|secret(?!ar)|(?<!max_)token(?!i[sz]|s?_?count)|api[-_ ]?key"
    r"|authorization$"
)

# Each name that matches the pattern contains one of these. A substring test is much faster.
_NAME_FRAGMENTS = ("pass", "secret", "token", "api", "authorization")
# Follows a fragment that is part of a name. An escape or a long run may be one, so it matches too.
_NAME_END = r'[^"\\]{0,200}+(?:"\s*:|[^"])'
# history.sql repeats this pattern.
_URL_PASSWORD = re.compile(r'(://[^ /:"\\?#]*:)([^ /"\\?#]+)@')
_MASK_JSON = Raw(json.encode(MASK))
# The last string of a truncated text has no closing quote.
_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?')
_has_sensitive_word = lru_cache(1024)(re.compile(SENSITIVE_NAME_PATTERN).search)
_split_object = json.Decoder(dict[str, Raw]).decode
_split_array = json.Decoder(list[Raw]).decode
_decode_names = json.Decoder(frozenset[str]).decode


class Masker:
    """Masks the values that have one of the lower-case `names`, or one that suggests a secret."""

    def __init__(self, names: Collection[str] = ()) -> None:
        self._names = names
        # JSON may escape other characters, so a name that has any matches every text.
        declared = (name.partition(".")[0] if _is_plain(name) else "" for name in names)
        self._fragments = (*_NAME_FRAGMENTS, *declared)

    def is_sensitive(self, name: str) -> bool:
        """Return whether the value of an argument, field or header called `name` is masked."""
        name = name.lower()
        return name in self._names or _has_sensitive_word(name) is not None

    def has_name_fragment(self, text: str) -> bool:
        """Return False only if `text`, which need not be JSON, contains no sensitive name."""
        return any(map(text.lower().__contains__, self._fragments))

    def may_have_secrets(self, text: str) -> bool:
        """Return False only if the JSON `text` has no sensitive value."""
        text = text.lower()
        for fragment in self._fragments:
            # A value such as "capital" has a fragment too, but no colon follows it.
            if fragment in text and _compile_name_pattern(fragment).search(text):
                return True
        return "://" in text and _URL_PASSWORD.search(text) is not None

    def mask_json(self, text: str, removed: list[Raw] | None = None) -> str:
        """Return the JSON `text` with its sensitive values masked, and append them to `removed`.

        Text that is truncated or invalid is cut before the first name that may be sensitive.
        """
        if not self.may_have_secrets(text):
            return text
        removed = [] if removed is None else removed
        previous_count = len(removed)
        try:
            masked = self._mask_document(text, removed)
        except DecodeError, RecursionError:
            pattern = "|".join(map(re.escape, self._fragments))
            prefix = re.split(pattern, text, maxsplit=1, flags=re.IGNORECASE)[0]
            return mask_url_passwords(prefix) + MASK
        return mask_url_passwords(masked if len(removed) > previous_count else text)

    def mask_result(self, text: str, secrets: Sequence[str]) -> str:
        """Like `mask_json`, and also mask each of `secrets` within the strings of `text`."""
        text = self.mask_json(text)
        return _STRING.sub(lambda match: mask_secrets(match[0], secrets), text) if secrets else text

    def list_secrets(self, *texts: str | None) -> list[str]:
        """Return the sensitive values in the JSON `texts`, in each form that errors quote."""
        removed: list[Raw] = []
        for text in texts:
            self.mask_json(text or "", removed)
        secrets: set[str] = set()
        for text in filter(None, texts):
            for _, password in _URL_PASSWORD.findall(text):
                secrets |= list_quoted_forms(password) | list_quoted_forms(unquote(password))
        for value in removed:
            with suppress(DecodeError, RecursionError):
                for scalar in _list_scalars(json.decode(value, type=object)):
                    secrets.update(list_quoted_forms(scalar))
        # A secret that contains another one must be replaced first.
        return sorted(secrets - {"", MASK}, key=len, reverse=True)

    def _mask_document(self, text: str, removed: list[Raw]) -> str:
        if is_message(text):
            return self._mask_message(text, removed)
        return bytes(self._mask_value("", json.decode(text, type=Raw), removed)).decode()

    def _mask_message(self, payload: str, removed: list[Raw]) -> str:
        message = decode_message(payload)
        body = self._mask_value("body", message.body, removed)
        headers, attributes = (
            json.decode(self._mask_members("", Raw(json.encode(values)), removed))
            for values in (message.headers, message.attributes)
        )
        # `original` and `hints` repeat parts of the body.
        content = message.content and replace(message.content, original=None)
        return replace(
            message, body=body, headers=headers, attributes=attributes, content=content, hints=None
        ).to_payload()

    def _mask_value(self, name: str, value: Raw, removed: list[Raw]) -> Raw:
        if self.is_sensitive(name) and bytes(value) != b"null":
            removed.append(value)
            return _MASK_JSON
        return self._mask_members(name, value, removed)

    def _mask_members(self, name: str, value: Raw, removed: list[Raw]) -> Raw:
        text = bytes(value)
        if text[0] not in b"{[" or not self.has_name_fragment(f"{name} {text.decode()}"):
            return value
        if text.startswith(b"{"):
            members = _split_object(value)
            # A failure callback's payload lists the sensitive names of the dead job's task.
            failed_names = None if name else members.get(SENSITIVE_NAMES_KEY)
            for key, item in members.items():
                if failed_names and key in SENSITIVE_PAYLOAD_KEYS:
                    masker = Masker(_decode_names(failed_names))
                    members[key] = Raw(masker._mask_document(bytes(item).decode(), removed))
                else:
                    members[key] = self._mask_value(key, item, removed)
            return Raw(json.encode(members))
        elements = enumerate(_split_array(value))
        return Raw(
            json.encode(
                [self._mask_value(f"{name}.{index}", item, removed) for index, item in elements]
            )
        )


def mask_url_passwords(text: str) -> str:
    """Return the JSON `text` with the password of each URL masked."""
    return _URL_PASSWORD.sub(rf"\1{MASK}@", text) if "://" in text else text


@lru_cache(1024)
def _compile_name_pattern(fragment: str) -> re.Pattern[str]:
    return re.compile(re.escape(fragment) + _NAME_END)


def _is_plain(name: str) -> bool:
    return name.isascii() and dumps(name) == f'"{name}"'


def _list_scalars(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _list_scalars(item)
    elif value is not None and not isinstance(value, bool):
        yield str(value)
