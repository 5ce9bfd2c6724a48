"""A seeded mutation fuzzer. Set FUZZ_CASES to run more cases than the suite does."""

import os
from random import Random

CASE_COUNT = int(os.environ.get("FUZZ_CASES", "1500"))
FRAGMENTS = [
    *" \t\r\n\0\"'`\\/:;,.@#?&=%+-*~_[]{}()<>|$",
    *("é", "ß", "٣", "²", "\u202e", "\ufeff", "\udc80", "😀", "%00", "%ff", "\\ud800", "\\u0000"),
    *("0", "-1", "1e999", "nan", "inf", "9" * 30, "9" * 5000, "null", "true", "[]", "{}", '""'),
    *("[" * 2000, '{"a":' * 2000, "a" * 5000),
]


def generate_mutations(examples):
    """Yield the `examples`, and then CASE_COUNT texts that differ from one by up to three edits."""
    yield from examples
    rng = Random(repr(examples))
    for _ in range(CASE_COUNT):
        text = rng.choice(examples)
        for _ in range(rng.randint(1, 3)):
            start = rng.randint(0, len(text))
            end = start + rng.choice((0, 0, 1, 1, 2, 5, 12))
            other = rng.choice(examples)
            excerpt = other[rng.randrange(len(other)) :][: rng.randint(1, 12)]
            text = text[:start] + rng.choice(("", excerpt, *rng.sample(FRAGMENTS, 2))) + text[end:]
        yield text


def fuzz_parser(parse, examples, error_types):
    """Call `parse` on mutations of `examples`. Return the accepted pairs and the error messages.

    Any exception other than `error_types` fails the test.
    """
    accepted, errors = [], []
    for text in generate_mutations(examples):
        try:
            accepted.append((text, parse(text)))
        except error_types as error:
            errors.append(str(error))
        except Exception as error:
            error.add_note(f"input: {text!r:.500}")
            raise
    assert [text for text, _ in accepted[: len(examples)]] == examples
    assert errors
    assert all(errors)
    return accepted, errors
