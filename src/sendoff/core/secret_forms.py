"""Lists the forms in which an error or a log record may quote a secret."""

import html
from base64 import b64decode
from contextlib import suppress
from json import dumps
from urllib.parse import quote, quote_plus


def list_quoted_forms(secret: str) -> set[str]:
    """Return `secret` as it is, and as `repr`, JSON, URLs and HTML escape it."""
    # A header's value may begin with a scheme, and a handler may quote only the credential.
    texts = {secret, secret.removeprefix("Bearer ").removeprefix("Basic ")}
    forms = set()
    with suppress(ValueError):
        # The JSON form of bytes is base64, and the handler receives them decoded.
        data = b64decode(secret, validate=True)
        forms.add(repr(data)[2:-1])
        texts.add(data.decode())
    for text in texts:
        if text.isascii() and text.isalnum():
            forms.add(text)
            continue
        # The second level is for an error that quotes a request's JSON body with `repr`.
        forms |= {form for escaped in _list_escapes(text) for form in _list_escapes(escaped)}
        forms |= {quote(text), quote(text, safe=""), quote_plus(text), html.escape(text)}
    return forms


def _list_escapes(text: str) -> set[str]:
    literals = (repr(text), ascii(text), dumps(text), dumps(text, ensure_ascii=False))
    return {
        text,
        *(literal[1:-1] for literal in literals),
        repr(text.encode())[2:-1],
        # `repr` escapes an apostrophe only if the surrounding text has a double quote.
        repr(f'"{text}')[2:-1],
        repr(f'"{text}'.encode())[3:-1],
    }
