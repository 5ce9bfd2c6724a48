import random
import string
import uuid

import pytest

from sendoff.core.error_signature import get_error_signature


@pytest.mark.parametrize(
    ("template", "values"),
    [
        ("RuntimeError: HTTP {} from the payment provider", (503, 404, 401)),
        ("HTTPError: HTTP Error {}: failed", (503, 404)),
        ("HTTPError: {} Server Error: for url: https://api.example/v1/7", (500, 502)),
        ("HTTPStatusError: Error '{}' for url 'https://a.example'", ("404 Not Found", "410 Gone")),
        ("ApiError: the provider returned {} for order 7", (503, 404)),
        ("ApiError: {}", (503, 404)),
        ("ApiError: status_code={}", (503, 404)),
        ('ApiError: {{"status": {}, "id": "a1"}}', (503, 404)),
        ("SMTPDataError: ({}, b'rejected')", (550, 451)),
        ("OSError: [Errno {}] failed", (2, 13)),
        ("CalledProcessError: Command 'x' returned non-zero exit status {}.", (1, 137)),
        ("ClientError: An error occurred ({}) in GetObject", ("NoSuchKey", "AccessDenied")),
        ("KeyError: '{}'", ("email", "first_name")),
        ("AttributeError: 'NoneType' object has no attribute '{}'", ("id", "name")),
        ("ConnectError: cannot reach https://{}/users/7", ("a.example", "b.example")),
        ("{}: failed", ("S3Error", "Http404", "Http403")),
    ],
)
def test_different_causes_have_different_signatures(template, values):
    assert len({get_error_signature(template.format(value)) for value in values}) == len(values)


@pytest.mark.parametrize(
    "template",
    [
        "LookupError: no such customer: {}",
        "LookupError: customer {} not found (HTTP 404)",
        "KeyError: 'cus_7{}'",
        "ValueError: can't charge '{}', and won't retry",
        "HTTPStatusError: Client error '404 Not Found' for url 'https://a.example/users/{}'",
        "FileNotFoundError: /data/{}/report.csv is missing",
    ],
)
def test_ids_do_not_change_the_signature(template):
    generator = random.Random(1)
    alphabet = string.ascii_letters + string.digits
    values = [
        *(7, 404, 503, 12.5, "cus_Nf3kQz", "cus_NfxkQz", "ORD-2030-17", "ada@example.com"),
        *("2030-01-01T10:00:00", "VxStGXRbZq"),
        *(uuid.UUID(int=generator.getrandbits(128)) for _ in range(50)),
        *("cus_" + "".join(generator.choices(alphabet, k=14)) for _ in range(50)),
    ]
    assert len({get_error_signature(template.format(value)) for value in values}) == 1
