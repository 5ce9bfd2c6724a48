"""A sensitive value reaches its handler, and appears nowhere else."""

import html
import io
import json
import logging
import random
from dataclasses import dataclass
from urllib.parse import quote, unquote, urlsplit

import pydantic
import pytest
from pydantic import SecretStr

import sendoff
from sendoff.app.client import Client
from sendoff.core.masking import Masker
from sendoff.core.summary import MAX_SUMMARY_BYTES, summarize_json
from tests.history.rows import read_history_text
from tests.monitoring.test_tracing import get_spans  # noqa: F401

SECRET = "s3cr3t/v@lue"
EMAIL = "ada@example.com"


class Login(pydantic.BaseModel):
    user: str
    phrase: SecretStr


@dataclass
class Account:
    logins: list[Login]


def declare_listed(app, calls):
    @app.task(sensitive=["card", "X-Signature"])
    def charge(email: str, card: str) -> None:
        calls.append(card)

    return charge.using(headers={"x-signature": SECRET}).job(EMAIL, SECRET)


def declare_named(app, calls):
    @app.task
    def connect(email: str, options: dict[str, list[dict[str, str]]]) -> None:
        calls.append(options["hosts"][0]["apiKey"])

    options = {"hosts": [{"apiKey": SECRET}]}
    return connect.using(headers={"Authorization": f"Bearer {SECRET}"}).job(EMAIL, options)


def declare_typed(app, calls):
    @app.task
    def log_in(account: Account, pin: SecretStr | None) -> None:
        calls.append(account.logins[0].phrase.get_secret_value())

    account = Account([Login(user=EMAIL, phrase=SecretStr(SECRET))])
    return log_in.job(account, SecretStr(SECRET))


def declare_large(app, calls):
    @app.task
    def upload(password: str, document: str, email: str) -> None:
        calls.append(password)

    return upload.job(SECRET, "é" * 50_000, EMAIL)


def declare_batch(app, calls):
    @app.batch(size=5)
    def log_in_all(logins: list[Login]) -> None:
        calls.append(logins[0].phrase.get_secret_value())

    return log_in_all.job(Login(user=EMAIL, phrase=SecretStr(SECRET)))


DECLARATIONS = (declare_listed, declare_named, declare_typed, declare_large, declare_batch)


def test_secrets_are_masked_while_stored_and_in_the_history(app, url, calls):
    jobs = [declare(app, calls) for declare in DECLARATIONS]
    handles = app.enqueue_many(jobs * 2)
    # This client has none of the tasks' code, and no worker has run yet.
    client = app if url == "memory://" else Client(url)
    assert SECRET not in repr(client.search_jobs())
    assert all(SECRET in job.payload for job in app.jobs())
    for handle in handles[len(jobs) :]:
        assert client.cancel(handle.id)
    app.drain()

    assert calls == [SECRET] * len(jobs)
    assert SECRET not in read_history_text(app)
    records = client.search_jobs(EMAIL)
    assert [job.id for job in reversed(records)] == [handle.id for handle in handles]
    # PostgreSQL masks a cancelled job in SQL, and must agree with the worker.
    texts = [(json.loads(job.payload), json.loads(job.headers or "{}")) for job in records]
    assert texts[: len(jobs)] == texts[len(jobs) :]
    assert texts[-1] == ({"email": EMAIL, "card": "***"}, {"x-signature": "***"})
    client.close()


@pytest.mark.parametrize("padding_length", [0, 2000])
def test_password_of_a_url_is_masked(app, padding_length):
    @app.task(retry=sendoff.Retry(attempts=2, base=0))
    def connect(url: str, note: str) -> None:
        if sendoff.current().attempt == 1:
            raise ConnectionError(f"{url} rejected {unquote(urlsplit(url).password)}")

    # The summary of large arguments cuts this URL within its password.
    url = f"smtp://{'u' * 84}:{quote(SECRET, safe='')}@host:25/"
    note = f"http://host:80?to={EMAIL}"
    handles = [connect.enqueue(url, note + "x" * padding_length) for _ in range(2)]
    assert SECRET[:6] not in repr(app.search_jobs())
    handles[0].cancel()
    app.drain()

    assert SECRET[:6] not in read_history_text(app)
    done, cancelled = app.search_jobs(note)
    assert done.payload == cancelled.payload
    assert done.failures[0].error.endswith(":***@host:25/ rejected ***")


@pytest.mark.stores("memory")
@pytest.mark.parametrize("suffix", ["ä", "'", "\"'\\ä\n<&"])
def test_each_quoted_form_of_a_secret_is_masked(app, suffix):
    @app.task
    def log_in(password: str, key: pydantic.SecretBytes) -> None:
        body, data = json.dumps({"login": password}), key.get_secret_value()
        values = [password.encode(), body, body.encode(), f'"{password}', data, data.decode()]
        raise sendoff.Permanent(f"{values} {password!a} {html.escape(password)}")

    log_in.enqueue(SECRET + suffix, pydantic.SecretBytes(f"{SECRET[:6]}-{suffix}".encode()))
    app.drain()
    error = app.jobs()[0].failures[0].error
    assert "Permanent: [b" in error
    assert SECRET[:6] not in error


def test_masked_value_of_a_stored_job_matches_no_search(app, calls):
    app.enqueue_many([declare_listed(app, calls)])
    assert app.search_jobs(SECRET[:6]) == []
    assert app.search_jobs(headers={"x-signature": SECRET}) == []


@pytest.mark.stores("memory")
def test_job_of_an_alias_is_masked(app):
    app.enqueue_by_name("old", {"card": SECRET}, delay=60)
    app.task(lambda card: None, name="new", aliases=["old"], sensitive=["card"])
    app.drain()
    assert json.loads(app.search_jobs()[0].payload) == {"card": "***"}


def test_message_is_masked_and_stays_decodable(app, calls):
    orders = app.exchange("orders")

    @orders.subscribe("#", sensitive=["iban"], queue="payments")
    def pay(event: dict[str, str]) -> None:
        calls.append(event["iban"])

    body = {"iban": SECRET, "note": "x" * 5000, "email": EMAIL}
    app.pause("payments")
    for _ in range(2):
        orders.using(headers={"token": SECRET}, order_key="a").publish("paid", body)
    app.exchange("logins").publish("new", Login(user="bob", phrase=SecretStr(SECRET)))
    assert SECRET not in repr(app.search_jobs())
    app.drain()
    assert app.cancel(app.jobs(queue="payments")[0].id) == 1
    app.resume("payments")
    app.drain()

    assert calls == [SECRET]
    assert SECRET not in read_history_text(app)
    done, cancelled = (json.loads(job.payload) for job in app.search_jobs(EMAIL))
    assert done == cancelled
    assert (done["key"], done["order_key"], done["body"]["iban"]) == ("paid", "a", "***")


@pytest.mark.stores("memory")
@pytest.mark.parametrize("formatter", [logging.Formatter(), sendoff.JsonFormatter()])
def test_errors_logs_progress_and_traces_are_masked(app, get_spans, formatter):  # noqa: F811
    logger = logging.getLogger("shop")

    @app.task(name="log_in", retry=sendoff.Retry(attempts=2, base=0))
    def log_in(password: str) -> None:
        sendoff.current().set_progress(1, message=f"using {password}")
        logger.warning("using %r", password, extra={"credential": password, "all": [{1: password}]})
        try:
            raise KeyError(password)
        except KeyError as error:
            logger.exception("lookup failed")
            # The truncation of a summary splits the text at about this length.
            raise ValueError(f"{'x' * 128}{password} rejected {'y' * 300}") from error

    handler = logging.StreamHandler(stream := io.StringIO())
    handler.addFilter(sendoff.JobContext())
    handler.setFormatter(formatter)
    logging.getLogger().addHandler(handler)
    try:
        log_in.enqueue(SECRET)
        app.drain()
    finally:
        logging.getLogger().removeHandler(handler)

    [job] = app.jobs()
    spans = [span.to_json() for span in get_spans("process log_in")]
    for text in (stream.getvalue(), *(failure.error for failure in job.failures), *spans):
        assert "KeyError: '***'" in text
        assert SECRET[:6] not in text
    assert job.progress.message == "using ***"
    assert len(spans) == 2


@pytest.mark.stores("memory")
def test_structured_log_message_remains_a_dict(app, calls):
    @app.task
    def log_in(password: str) -> None:
        record = logging.makeLogRecord({"msg": {"event": f"using {password}", "user": 7}})
        sendoff.JobContext().filter(record)
        calls.append(record.msg)

    log_in.enqueue(SECRET)
    app.drain()
    assert calls == [{"event": "using ***", "user": 7}]


@pytest.mark.stores("memory")
def test_enqueue_error_does_not_quote_a_secret(app):
    @app.task(sensitive=["codes"])
    def verify(codes: list[str]) -> None: ...

    with pytest.raises(sendoff.InvalidJob) as raised:
        verify.enqueue({SECRET})
    assert SECRET not in str(raised.value)


@pytest.mark.stores("memory")
def test_plain_string_for_a_secret_type_names_the_expected_type(app):
    @app.task
    def verify(code: SecretStr) -> None: ...

    with pytest.raises(sendoff.InvalidJob, match="Expected `SecretStr`, got `str`"):
        verify.enqueue(SECRET)


@pytest.mark.stores("memory")
def test_dotted_path_masks_its_field(app):
    app.task(lambda smtp: None, name="send", sensitive=["smtp.login"]).enqueue({"login": SECRET})
    assert json.loads(app.search_jobs()[0].payload) == {"smtp": {"login": "***"}}


@pytest.mark.stores("sqlite")
def test_removing_a_declaration_unmasks_the_value(app, url):
    app.task(lambda card: None, name="charge", sensitive=["card"]).using(delay=60).enqueue(SECRET)
    next_release = sendoff.App(url)
    next_release.task(lambda card: None, name="charge")
    assert app.search_jobs(SECRET) == []
    next_release.drain()
    assert len(app.search_jobs(SECRET)) == 1
    next_release.close()


@pytest.mark.parametrize("options", [{"sensitive": 7}, {"sensitive": [7]}, {"history": 60}])
def test_invalid_option_is_rejected(options):
    with pytest.raises(sendoff.ConfigurationError, match=next(iter(options))):
        sendoff.App("memory://").task(lambda: None, name="task", **options)


SENSITIVE_NAMES = ("password", "db_passwd", "clientSecret", "X-Auth-Token", "API key", "CARD")
SENSITIVE_NAMES += ("x" * 120 + "_token",)
PLAIN_NAMES = ("secretary", "max_tokens", "token_count", "tokenizer", "passenger", "rapid", "é")


def generate_value(rng, depth=0):
    """Return a random JSON value, and that value with each sensitive one masked."""
    kind = rng.choice(["object", "array", "scalar"][: 1 if depth == 0 else 3] if depth < 4 else [0])
    if kind == "array":
        items = [generate_value(rng, depth + 1) for _ in range(rng.randrange(4))]
        return [item[0] for item in items], [item[1] for item in items]
    if kind != "object":
        scalar = rng.choice([None, 7, True, 'a"b\\', "ü" * rng.choice([1, 150, 700])])
        return scalar, scalar
    value, masked = {}, {}
    for name in rng.sample(SENSITIVE_NAMES + PLAIN_NAMES, rng.randrange(6)):
        value[name], masked[name] = generate_value(rng, depth + 1)
        if name in SENSITIVE_NAMES:
            value[name], masked[name] = rng.choice([SECRET, [SECRET, value[name]]]), "***"
    return value, masked


def test_masking_of_random_json():
    rng, masker = random.Random(1), Masker(["card"])
    for _ in range(300):
        value, expected = generate_value(rng)
        text = json.dumps(value, ensure_ascii=rng.random() < 0.5)
        assert json.loads(masker.mask_json(text)) == expected
        assert SECRET[:3] not in masker.mask_json(text[: rng.randint(0, len(text))])
        summary = summarize_json(text, masker)
        assert len(summary.encode()) <= MAX_SUMMARY_BYTES
        assert SECRET[:3] not in json.dumps(json.loads(summary))


@pytest.mark.stores("postgres")
def test_postgres_masks_random_json_like_the_worker(app):
    rng = random.Random(2)
    task = app.task(lambda value: None, name="task", sensitive=["card"])
    values = [generate_value(rng)[0] for _ in range(100)] + ["\0" * 2000, {"token": "\0"}]
    app.enqueue_many(map(task.job, values))
    expected = [summarize_json(job.payload, Masker(["card"])) for job in app.jobs(limit=100)]
    assert app.cancel(all=True) == len(values)
    actual = [job.payload for job in reversed(app.search_jobs(limit=len(values)))]
    for actual_text, expected_text in zip(actual, expected, strict=False):
        # A summary that is only a prefix may end at a slightly different index.
        assert actual_text[:600] == expected_text[:600]
        assert len(actual_text.encode()) <= MAX_SUMMARY_BYTES
        assert ("..." in json.loads(actual_text)) == ("..." in json.loads(expected_text))
    assert actual[100:] == ['{"...":"***"}'] * 2
