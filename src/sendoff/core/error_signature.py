"""Reduces an error message to a signature, which errors with the same cause have in common.

Values that differ between jobs, such as ids, numbers and quoted text, are replaced by a wildcard.
Values that identify the cause, such as status codes and attribute names, are kept.
"""

import re
from http import HTTPStatus

WILDCARD = "…"

_REASON_PHRASES = "|".join(re.escape(status.phrase) for status in HTTPStatus)
_CODE_LABEL = r"http(?:/[\d.]+)?|status(?:[ _]?code)?|code|errno|sqlstate|signal|winerror"
_STATUS_LABEL = r"error|returned|respon(?:se|ded(?: with)?)|answered|got|received|failed with"
_NAME_LABEL = (
    "attribute|argument|named|name|column|relation|table|constraint|field|setting|variable"
)
_CAUSE_PATTERNS = (
    # "HTTP 503", "[Errno 111]" and "exit status 2".
    rf"[\"']?(?i:\b(?:{_CODE_LABEL})[\"']?[ :=]{{1,2}}-?(?:\d{{1,5}}|\d\d[A-Z]\d\d))\b(?![-.]\w)",
    rf"(?i:\b(?:{_STATUS_LABEL}))[ :=\[(]{{1,3}}[1-5]\d\d\b(?![-.]\w| (?:bytes|rows|items))",
    rf"'?\b[1-5]\d\d,? (?:{_REASON_PHRASES}|Client Error|Server Error)\b'?",
    # A message that starts with a status code, and an SMTP reply.
    r"^[\w.]+: \(?[1-5]\d\d(?=$|[:,]| [A-Z-])",
    r"^KeyError: '[a-zA-Z]+(?:_[a-z]+|_[A-Z]+)*'$",
    rf"\b(?:{_NAME_LABEL}):? [\"'][a-zA-Z_.]+[\"']",
    r"'\w+' object\b",
)
_TOKEN = re.compile(
    rf"(?P<cause>{'|'.join(_CAUSE_PATTERNS)}|^[\w.]+(?=:|$))"
    r"|(?P<quote>[\"']?)(?P<origin>\b[a-z]+://)(?:[^\s/@]*@)?(?P<host>[^\s/?'\"]*)\S*"
    r"|(?P<value>(?<!\w)'[^']*'|\"[^\"]*\"|[\w.+-]+@[\w.-]+|(?<![\w>])/[^\s,;)]+)"
    r"|(?P<word>\w+(?:[-.+]\w+)*)"
)
_WILDCARD_SEQUENCE = re.compile(rf"-?{WILDCARD}(?:[ ,:/-]*{WILDCARD})*")
_PREFIXED_ID = re.compile(r"[a-z]+[_-]\w*[A-Z]")
_SYLLABLE = re.compile(r"[a-z]{3}")
_HEXADECIMAL_ID = re.compile(r"[a-f]{8,}")
MIN_RANDOM_ID_LENGTH = 8


def get_error_signature(error: str) -> str:
    """Return the signature of the one-line summary `error`."""
    return _WILDCARD_SEQUENCE.sub(WILDCARD, _TOKEN.sub(_replace_token, error))


def _replace_token(match: re.Match[str]) -> str:
    if match["cause"]:
        return match[0]
    if match["origin"]:
        host = match["host"]
        return match["origin"] + (WILDCARD if _is_identifier(host.partition(":")[0]) else host)
    return WILDCARD if match["value"] or _is_identifier(match[0]) else match[0]


def _is_identifier(word: str) -> bool:
    """Return whether `word` looks like a number or a generated id, and not like a name."""
    if any(map(str.isdigit, word)) or _PREFIXED_ID.match(word) or _HEXADECIMAL_ID.fullmatch(word):
        return True
    is_mixed_case = word.isascii() and not (word.isupper() or word.islower())
    return is_mixed_case and len(word) >= MIN_RANDOM_ID_LENGTH and not _SYLLABLE.search(word)
