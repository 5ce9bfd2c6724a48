"""`sendoff routes`: lists, tests and changes the stored subscriptions."""

from collections.abc import Sequence
from itertools import groupby
from typing import Annotated

from cyclopts import Parameter
from msgspec.structs import asdict

from sendoff.app.app import App
from sendoff.app.client import get_state
from sendoff.bus import subscriptions
from sendoff.bus.health import read_health
from sendoff.bus.subscriptions import SubscriptionSet
from sendoff.cli.connection import open_client
from sendoff.cli.loading import load_app
from sendoff.cli.options import AsJson, Flag, Url, parse_header
from sendoff.cli.output import print_json, print_note
from sendoff.core import validation
from sendoff.core.message import Subscription
from sendoff.core.message_move import Subscriber, SubscriptionUpdate
from sendoff.core.routing import Router
from sendoff.core.text import escape_control_characters
from sendoff.errors import ConfigurationError
from sendoff.monitoring.formatting import format_count


def manage_routes(
    target: Annotated[str | None, Parameter(name=["MODULE:APP", "--app"])] = None,
    *,
    exchange: str | None = None,
    key: str | None = None,
    header: list[str] | None = None,
    apply: Flag = False,
    prune: Flag = False,
    remove: str | None = None,
    rename: tuple[str, str] | None = None,
    replay: Flag = False,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Show the stored subscriptions, or where a message would go.

    Parameters
    ----------
    target
        The App whose store to use. The options that change subscriptions need it.
    exchange
        Only this exchange.
    key
        Only the subscriptions that match this routing key.
    header
        Only those that match this header, as NAME=VALUE. May be repeated.
    apply
        Store the App's subscriptions, and remove none.
    prune
        Store them, and remove the App's stored subscriptions that its code no longer has.
    remove
        Remove the subscriptions of this subscriber that are stored under the App's name. It is for
        an App with no name whose module was renamed, which --prune treats as another App.
    rename
        OLD NEW. Move the stored deliveries of subscriber OLD to NEW, and unsubscribe OLD. A
        message that arrived between the deploy and the rename may be handled under both names.
    replay
        Route the unroutable messages again.
    """
    has_filter = (exchange, key, header) != (None, None, None)
    change_count = apply + prune + (remove is not None) + (rename is not None)
    if change_count + replay + has_filter > 1:
        raise ConfigurationError(
            "--apply, --prune, --remove, --rename and --replay are mutually exclusive, "
            "and apply to every exchange"
        )
    if change_count and not target:
        raise ConfigurationError(
            "changing subscriptions requires the App: pass MODULE:APP, such as shop:app"
        )
    if target and url:
        raise ConfigurationError("an App has its own store: pass MODULE:APP or --url, not both")
    app = load_app(target) if target else None
    client = app or open_client(url)
    store = get_state(client).store
    store.check_schema(create=apply)
    if replay:
        count = client.replay()
        if as_json:
            print_json({"replayed": count})
        else:
            print(f"Replayed {format_count(count, 'message')}.")
        return
    if app and prune:
        routes, name, empty_message = app.prune(), "pruned", "There is nothing to prune."
        _report_unpruned(app)
    elif app and apply:
        routes, name, empty_message = (
            get_state(app).registry.list_subscriptions(),
            "applied",
            "The App has no subscribers.",
        )
        subscriptions.store_subscriptions(store, routes)
    elif app and rename:
        routes, name = _rename_subscriber(app, *rename), "removed"
        empty_message = f"{rename[0]} has no subscriptions left."
        print_note(
            f"{rename[1]} now has the deliveries of {rename[0]}. A message that arrived between "
            "the deploy and the rename may be handled under both names"
        )
    elif app and remove is not None:
        routes, name, empty_message = _remove_subscriber(app, remove), "removed", ""
    else:
        routes = _select_routes(SubscriptionSet(store).subscriptions, exchange, key, header)
        name = "routes"
        empty_message = (
            "No subscriber matches." if has_filter else "No worker has stored a subscription yet."
        )
        if (app and get_state(app).system.open_bus) or read_health(store):
            empty_message = (
                f"No subscriber in this store {'matches' if has_filter else 'is known'}."
            )
            print_note("other systems on the bus are not shown")
    if as_json:
        print_json({name: [_build_json_object(route) for route in routes]})
    elif not routes:
        print(empty_message)
    else:
        print(*[f"{name.capitalize()}:"] if change_count else [], *_format_tree(routes), sep="\n")


def _list_undeclared(app: App) -> list[Subscription]:
    """Return the subscriptions under the name of `app` whose subscribers it does not have."""
    stored = SubscriptionSet(get_state(app).store).list_for_system(get_state(app).system.name)
    return [
        route for route in stored if route.destination.task not in get_state(app).registry.bindings
    ]


def _report_unpruned(app: App) -> None:
    if tasks := sorted({route.destination.task for route in _list_undeclared(app)}):
        print_note(
            f"kept {', '.join(tasks)}, which another App with no name has stored. "
            "If that App no longer exists, pass --remove SUBSCRIBER"
        )


def _remove_subscriber(app: App, task: str) -> list[Subscription]:
    if task in get_state(app).registry.bindings:
        raise ConfigurationError(
            f"--remove {task}: the App would store it again, so delete the subscriber first"
        )
    undeclared = _list_undeclared(app)
    if not (removed := [route for route in undeclared if route.destination.task == task]):
        raise ConfigurationError(
            f"--remove {task}: no such subscriber is stored under this App's name. "
            "`sendoff routes` lists them"
        )
    get_state(app).system.remove_subscriptions(
        removed, get_state(app).registry.list_subscriptions(), get_state(app).store
    )
    return removed


def _rename_subscriber(app: App, old_task: str, new_task: str) -> list[Subscription]:
    store, declared = get_state(app).store, get_state(app).registry.list_subscriptions()
    destinations = {route.destination.task: route.destination for route in declared}
    if new_task not in destinations:
        suggestion = validation.suggest_name(new_task, destinations)
        raise ConfigurationError(f"--rename: the App has no subscriber {new_task!r}: {suggestion}")
    if old_task in get_state(app).registry.definitions:
        raise ConfigurationError(f"--rename: the App still has {old_task!r}, so delete that first")
    removed = [route for route in _list_undeclared(app) if route.destination.task == old_task]
    if not removed and not app.jobs(task=old_task, limit=1):
        raise ConfigurationError(f"--rename: {old_task!r} has no subscriptions and no deliveries")
    subscriptions.store_subscriptions(store, declared)
    get_state(app).system.remove_subscriptions(removed, declared, store)
    order_group = destinations[new_task].order_group or ""
    subscriber = Subscriber(app.name, new_task, order_group, old_task)
    store.update_subscriptions(SubscriptionUpdate({}, [subscriber]))
    return removed


def _select_routes(
    stored: list[Subscription], exchange: str | None, key: str | None, header: list[str] | None
) -> list[Subscription]:
    exchanges = sorted({route.binding.exchange for route in stored})
    if exchange is not None:
        if exchange not in exchanges:
            remedy = (
                validation.suggest_name(exchange, exchanges)
                if stored
                else "start a worker that subscribes"
            )
            raise ConfigurationError(f"exchange {exchange!r} has no subscribers: {remedy}")
        exchanges = [exchange]
    if key is None and header is None:
        return [route for route in stored if route.binding.exchange in exchanges]
    router = Router((route.binding, route) for route in stored)
    headers = dict(map(parse_header, header or ()))
    return [route for name in exchanges for route in router.route(name, key or "", headers)]


def _build_json_object(subscription: Subscription) -> dict[str, object]:
    system = {"system": subscription.system or None}
    fields = ("task", "queue", "priority", "ordered")
    destination = {name: getattr(subscription.destination, name) for name in fields}
    return asdict(subscription.binding) | destination | system


def _format_tree(routes: Sequence[Subscription]) -> list[str]:
    def format_exchange(route: Subscription) -> str:
        return f"{route.binding.exchange} ({route.binding.type})"

    lines = []
    for title, group in groupby(sorted(routes, key=format_exchange), format_exchange):
        bindings = sorted(group, key=lambda route: route.binding.condition)
        width = max(len(escape_control_characters(route.binding.condition)) for route in bindings)
        lines.append(title)
        for route in bindings:
            connector, destination = "└──" if route is bindings[-1] else "├──", route.destination
            owner = f", of {route.system}" if route.system else ""
            condition = escape_control_characters(route.binding.condition).ljust(width)
            target = f'{destination.task} in queue "{destination.queue}"{owner}'
            lines.append(f"{connector} {condition} → {target}")
    return [escape_control_characters(line) for line in lines]
