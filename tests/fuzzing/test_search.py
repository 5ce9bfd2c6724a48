"""Any search text finds the jobs that contain it, or raises ConfigurationError."""

from unicodedata import normalize

from sendoff.core.search import build_excerpt
from sendoff.errors import ConfigurationError
from tests.fuzzing.mutation import fuzz_parser

SECRET = "Zq7pw"
EXAMPLES = ["ada+a_b@example.com", 'say "hi" \\ 100%', "Zoë 山田 😀", "it's\ta\nline; --"]


def test_search_text(app):
    task = app.task(lambda value, password: None, name="task")
    values = {task.enqueue(value, SECRET).id: value for value in EXAMPLES}
    app.drain()
    values |= {task.enqueue(value, SECRET).id: value for value in EXAMPLES}
    payloads = {job.id: job.payload for job in app.search_jobs()}
    assert len(payloads) == len(values)

    accepted, errors = fuzz_parser(app.search_jobs, [*EXAMPLES, SECRET], ConfigurationError)

    for text, jobs in accepted:
        text = text.encode(errors="replace").decode().strip()
        term = normalize("NFC", text).lower()
        value_ids = {job_id for job_id, value in values.items() if term in value.lower()}
        # The text can also match the JSON around a value, or spell an id.
        other_ids = {
            job_id
            for job_id, payload in payloads.items()
            if term in payload.lower() or term.lstrip("0") == str(job_id)
        }
        job_ids = [job.id for job in jobs]
        assert value_ids <= set(job_ids), text
        assert job_ids == sorted(set(job_ids), reverse=True), text
        for job_id in set(job_ids) - other_ids:
            assert build_excerpt(payloads[job_id], text, 60), text
    assert SECRET not in repr([jobs for _, jobs in accepted] + errors)
    assert app.search_jobs(SECRET) == []
