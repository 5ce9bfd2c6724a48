"""The arithmetic of backoff."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sendoff import Retry
from sendoff.core.validation import MAX_DURATION

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)

durations = st.floats(0, MAX_DURATION)
attempts = st.integers(1, 80) | st.integers(1, 10**9)
chances = st.floats(0, 1)


@seeded
@given(durations, durations, attempts, chances)
def test_pause_is_between_base_and_cap(base, cap, attempt, chance):
    pause = Retry(base=base, cap=cap).delay(attempt, chance)
    assert min(base, cap) <= pause <= cap * (1 + 1e-12)


@seeded
@given(durations, durations, attempts, chances)
def test_later_attempt_never_waits_less(base, cap, attempt, chance):
    retry = Retry(base=base, cap=cap)
    assert retry.delay(attempt, chance) <= retry.delay(attempt + 1, chance) * (1 + 1e-12)


@seeded
@given(st.floats(0.001, 60), st.integers(1, 20), chances)
def test_pause_doubles_until_it_meets_the_cap(base, attempt, chance):
    retry = Retry(base=base, cap=MAX_DURATION)
    assert retry.delay(attempt + 1, chance) == pytest.approx(2 * retry.delay(attempt, chance))


@seeded
@given(attempts)
@example(5000)
def test_pauses_stay_jittered_and_finite_at_any_attempt(attempt):
    shortest, longest = (Retry().delay(attempt, chance) for chance in (0, 1))
    assert 1.2 * shortest < longest <= 3600
    assert attempt < 13 or longest == 3600
