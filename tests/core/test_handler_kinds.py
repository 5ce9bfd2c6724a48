"""Decorated functions, partials, callable instances and methods as handlers."""

import json
from contextlib import contextmanager
from decimal import Decimal
from functools import cache, partial, update_wrapper, wraps
from itertools import count
from typing import TypedDict, Unpack
from uuid import UUID

import pytest

import sendoff
from tests.core.codec_helpers import build_codec, call_through_codec
from tests.core.samples import USER, Colour

PRICE = Decimal("4.99")


class Session:
    pass


def forward_call(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def return_call_shape(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        function(*args, **kwargs)
        return args, kwargs

    return wrapper


def inject_first(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function(Session(), *args, **kwargs)

    return wrapper


def inject_keyword(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, session=Session(), **kwargs)

    return wrapper


def add_parameters(function):
    @wraps(function)
    def wrapper(tenant: UUID, *args, colour: Colour | None = None, **kwargs):
        return tenant, colour, kwargs.pop("locale", None), function(*args, **kwargs)

    return wrapper


def charge(user: UUID, amount: Decimal = PRICE, *rest: int, **options: Decimal):
    return user, amount


def refund(user: UUID, amount: Decimal):
    return user, amount


@pytest.mark.parametrize("handler", [charge, refund])
@pytest.mark.parametrize(
    ("args", "kwargs"),
    [((USER, PRICE), {}), ((USER,), {"amount": PRICE}), ((), {"amount": PRICE, "user": USER})],
)
def test_decorator_observes_the_shape_of_the_call(handler, args, kwargs):
    assert call_through_codec(return_call_shape(handler), *args, **kwargs) == (args, kwargs)


def test_decorator_observes_variadic_arguments():
    args, kwargs = (USER, PRICE, 1, 2), {"fee": PRICE}
    assert call_through_codec(return_call_shape(charge), *args, **kwargs) == (args, kwargs)


def test_payload_without_a_shape_is_passed_as_in_release_0_1():
    payload = json.dumps({"user": str(USER), "amount": "4.99"})
    assert build_codec(return_call_shape(refund)).call_handler(payload) == ((USER, PRICE), {})


@pytest.mark.parametrize("kwargs", [{}, {"amount": PRICE}])
def test_decorator_may_inject_arguments(kwargs):
    @inject_first
    def leading(session: Session, user: UUID, amount: Decimal = PRICE):
        return type(session), user, amount

    @forward_call
    @inject_keyword
    def trailing(user: UUID, session: Undefined, amount: Decimal = PRICE):  # noqa: F821
        return type(session), user, amount

    for handler in (leading, trailing):
        assert call_through_codec(handler, USER, **kwargs) == (Session, USER, PRICE)


def add_line(session, price: float, quantity: int = 1, *weights: float):
    return price, quantity, *weights


def inject_with_partial(function):
    return update_wrapper(partial(function, Session()), function)


@pytest.mark.parametrize("decorator", [inject_first, inject_with_partial])
@pytest.mark.parametrize("args", [(9.5, 2), (9, 2), (9,), (9.5, 2, 3, 4.0)])
def test_shifted_positional_arguments_are_not_converted(decorator, args):
    codec = build_codec(decorator(add_line))
    payload = codec.encode_arguments(args, {})
    for stored in (payload, codec.validate_payload(payload.encode())):
        assert repr(codec.call_handler(stored)[: len(args)]) == repr(args)


def test_reordered_positional_arguments_are_not_converted():
    def handler(price: float, quantity: int):
        return price, quantity

    swapped = wraps(handler)(lambda *args: handler(*reversed(args)))
    assert repr(call_through_codec(swapped, 2, 9)) == "(9, 2)"


def test_positional_argument_that_needs_conversion_is_refused_with_the_remedy():
    @inject_keyword
    def handler(point: tuple[float, float], session: Session):
        return point

    with pytest.raises(sendoff.InvalidJob, match="pass it by keyword"):
        call_through_codec(handler, (1, 2))
    assert repr(call_through_codec(handler, point=(1, 2))) == "(1.0, 2.0)"


def test_decorator_may_add_parameters():
    received = call_through_codec(
        add_parameters(charge), UUID(int=1), USER, colour=Colour.RED, locale=PRICE
    )
    assert received == (UUID(int=1), Colour.RED, PRICE, (USER, PRICE))
    received = call_through_codec(add_parameters(refund), UUID(int=1), USER, PRICE, locale="de")
    assert received == (UUID(int=1), None, "de", (USER, PRICE))


@pytest.mark.parametrize("decorator", [forward_call, cache])
def test_decorator_that_only_forwards_keeps_the_signature_check(decorator):
    with pytest.raises(sendoff.InvalidJob, match="amount"):
        call_through_codec(decorator(refund), USER)


def test_decorator_that_injects_keeps_the_type_check():
    with pytest.raises(sendoff.InvalidJob, match='argument "user"'):
        call_through_codec(inject_keyword(refund), "ada", PRICE)


def test_unpacked_variadic_parameters_are_decoded_by_their_annotations():
    class Options(TypedDict):
        user: UUID

    def handler(*values: *tuple[Decimal, UUID], **options: Unpack[Options]):
        return values, options

    assert call_through_codec(handler, PRICE, USER, user=USER) == ((PRICE, USER), {"user": USER})
    with pytest.raises(sendoff.InvalidJob, match='"options"'):
        call_through_codec(handler, PRICE, USER, user=USER, unknown=1)
    with pytest.raises(sendoff.InvalidJob, match='"options"'):
        call_through_codec(handler, PRICE, USER)


@pytest.mark.stores("memory")
def test_partials_instances_and_methods_run(app, calls):
    class Billing:
        async def __call__(self, amount: "Decimal"):  # noqa: UP037
            calls.append(amount)

        @forward_call
        def charge(self, currency: str, amount: Decimal):
            calls.append(amount)

        @app.task
        @classmethod
        def refund(cls, amount: Decimal):
            calls.append(amount if cls is Billing else cls)

        @app.task
        @staticmethod
        def invoice(amount: Decimal):
            calls.append(amount)

    class Reseller(Billing):
        pass

    app.task(Billing(), name="instance").enqueue(PRICE)
    app.task(Billing().charge).enqueue("EUR", PRICE)
    app.task(partial(Billing().charge, "EUR"), name="partial").enqueue(PRICE)
    Billing.refund.enqueue(PRICE)
    Billing().invoice.enqueue(PRICE)
    app.drain()
    Billing().refund(PRICE)
    Reseller.refund(PRICE)
    assert calls == [*[PRICE] * 6, Reseller]
    assert not hasattr(Reseller.refund, "enqueue")


def test_unbound_method_is_refused_when_defined():
    with pytest.raises(sendoff.ConfigurationError, match=r'"self".*bound method'):

        class Mailer:
            @sendoff.App("memory://").task
            def send(self, address: str):
                pass


@pytest.mark.stores("memory")
def test_batch_handler_and_subscriber_may_have_injected_parameters(app, calls):
    @app.batch(size=2)
    @inject_first
    def store(session: Session, users: list[UUID], retries: int = 0):
        calls.extend(users)

    users = app.exchange("users", type="fanout")

    @users.subscribe()
    @inject_first
    def welcome(session: Session, user: UUID):
        calls.append(user)

    store.enqueue(USER)
    users.publish(USER)
    app.drain()
    assert calls == [USER, USER]

    with pytest.raises(sendoff.ConfigurationError, match='"tenant" or "user"'):
        users.subscribe(name="ambiguous")(inject_first(_handle_tenant_user))


def _handle_tenant_user(tenant: str, user: UUID):
    pass


def test_wrapped_generator_is_refused_unless_the_wrapper_iterates_it():
    def export_rows():
        yield 1

    async def stream_rows():
        yield 1

    @wraps(export_rows)
    def collect_rows():
        return list(export_rows())

    for handler in (forward_call(export_rows), inject_first(stream_rows), partial(export_rows)):
        with pytest.raises(sendoff.ConfigurationError, match="yields"):
            build_codec(handler)
    assert call_through_codec(forward_call(collect_rows)) == [1]
    with call_through_codec(contextmanager(export_rows)) as row:
        assert row == 1


@pytest.mark.stores("memory")
def test_oversized_generator_is_refused_before_it_is_exhausted(app, record_call):
    orders = app.exchange("orders")
    text = "x" * 1_000_000
    for submit, job in [
        (app.enqueue_many, record_call.job(text)),
        (orders.publish_many, orders.message("created", text)),
    ]:
        counter = count()
        with pytest.raises(sendoff.InvalidJob, match="in parts"):
            submit(job for _ in counter)
        assert next(counter) == 269
    assert app.jobs() == []
