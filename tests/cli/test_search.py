"""`sendoff search`, and the history and masking in the other commands."""

import pytest

pytestmark = pytest.mark.stores("sqlite")

SECRET = "4242-4242"


@pytest.fixture
def charge(shop):
    return shop.task(lambda email, card: None, name="charge", sensitive=["card"])


@pytest.mark.stores("sqlite", "postgres")
def test_search_finds_a_finished_job_and_why_explains_it(run_cli, shop, charge):
    done = charge.using(headers={"seats": 3}).enqueue("ada@example.com", SECRET)
    cancelled = charge.enqueue("bob@example.com", SECRET)
    cancelled.cancel()
    shop.drain()

    [_, row] = run_cli("search ada@example.com").text.splitlines()
    assert row.split()[:6] == [str(done.id), "default", "charge", "done", "1", "ended"]
    result = run_cli("search --json --header seats=3 --since 1h --state done").json
    [job] = result["jobs"]
    assert job["arguments"] == {"email": "ada@example.com", "card": "***"}
    assert job["created_at"] <= job["started_at"] <= job["finished_at"]
    assert (result["has_more"], result["is_partial"]) == (False, False)
    assert run_cli("why --json", done.id).json["reason"] == "done"
    assert "was cancelled" in run_cli("why", cancelled.id).text


def test_search_says_when_there_is_more_or_nothing(run_cli, charge):
    handles = [charge.enqueue("\x1b[31m", SECRET) for _ in range(2)]
    text = run_cli("search --limit 1").text
    assert f"--before {handles[1].id}" in text
    assert "\x1b" not in text
    assert run_cli("search nobody --until 2030-01-01T00:00Z").text == "No job matches.\n"
    assert "an age such as 2h" in run_cli("search --since yesterday").error_line


def test_table_shows_the_match_within_long_arguments(run_cli, charge):
    charge.enqueue(f"{'x' * 5000} ada@example.com {'y' * 5000}", SECRET)
    assert "x ada@example.com y" in run_cli("search ADA@example.com").text


def test_search_rejects_an_unknown_queue_or_state(run_cli, charge):
    charge.enqueue("ada@example.com", SECRET)
    assert "there is no queue 'defualt'" in run_cli("search ada --queue defualt").error_line
    assert '"done", "cancelled"' in run_cli("search --state succeeded").error_line


def test_jobs_masks_its_table_and_details_but_not_its_json(run_cli, charge):
    handle = charge.enqueue("ada@example.com", SECRET)
    for text in (run_cli("jobs").text, run_cli("jobs", handle.id).text):
        assert '"card":"***"' in text
        assert SECRET not in text
    assert run_cli("jobs --json").json["jobs"][0]["arguments"]["card"] == SECRET


def test_worker_masks_the_records_of_the_applications_own_log_handler(project, url):
    project.use_store(url)
    project.write_file(
        "shop.py",
        """
        import logging
        import sendoff

        logging.basicConfig(level="INFO")
        formatter = logging.Formatter("%(message)s %(request)s", defaults={"request": ""})
        logging.root.handlers[0].setFormatter(formatter)
        app = sendoff.App()

        @app.task(sensitive=["card"])
        def charge(card: str) -> None:
            logging.info("charging %s", card, extra={"request": {"cards": [card]}})
            raise sendoff.Permanent(f"{card} was declined")
        """,
    )
    project.run_python("-c", f"import shop; shop.charge.enqueue({SECRET!r})")
    log = project.run_sendoff("worker", "shop:app", "--drain").stderr
    assert "charging *** {'cards': ['***']}" in log
    assert "*** was declined" in log
    assert SECRET not in log
