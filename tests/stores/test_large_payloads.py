"""Large payloads take a separate path through a claim."""

from random import Random

import pytest

CHARACTERS = 'ab \n"\\\0\x1d\x1e\x1fé😀'


@pytest.mark.parametrize("option", [None, "order_key", "partition_key", "debounce_key", "priority"])
def test_large_and_small_arguments_reach_their_own_jobs(app, option):
    rng, received = Random(0), {}
    texts = ["".join(rng.choices(CHARACTERS, k=rng.choice((5, 300, 9000)))) for _ in range(60)]

    @app.task
    async def record_text(index: int, text: str) -> None:
        received[index] = text

    for index, text in enumerate(texts):
        options = {
            None: {},
            "priority": {"priority": index % 3},
            "debounce_key": {"debounce_key": str(index), "debounce_delay": 0},
        }.get(option, {option: str(index % 3)})
        record_text.using(**options).enqueue(index, text)
    app.drain()

    assert received == dict(enumerate(texts))
