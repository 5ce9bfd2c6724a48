"""Matches messages to bindings, by RabbitMQ's rules for the four types of exchange."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Literal

from msgspec import Struct, json

type ExchangeType = Literal["direct", "topic", "fanout", "headers"]
type Match = Literal["all", "any", "all-with-x", "any-with-x"]
type Header = str | int | float | bool | None
# A header's name, its value and whether that is a boolean, since True == 1 in Python.
type _HeaderTerm = tuple[str, Header, bool]

EXCHANGE_TYPES: tuple[ExchangeType, ...] = ("direct", "topic", "fanout", "headers")
MATCH_MODES: tuple[Match, ...] = ("all", "any", "all-with-x", "any-with-x")
# Followed by the name of a queue on the broker, it is the name under which that queue's messages
# are routed. No exchange can have it.
CONSUMED_QUEUE_PREFIX = "(queue) "


class Binding(Struct, omit_defaults=True):
    """Selects messages of an exchange. In `headers`, None matches any value of that header."""

    exchange: str
    type: ExchangeType
    pattern: str = ""
    headers: dict[str, Header] = {}
    match: Match = "all"

    @property
    def consumed_queue(self) -> str | None:
        """The queue on the broker whose messages it selects, if it is from `App.consume`."""
        is_queue = self.exchange.startswith(CONSUMED_QUEUE_PREFIX)
        return self.exchange.removeprefix(CONSUMED_QUEUE_PREFIX) if is_queue else None

    @property
    def condition(self) -> str:
        """A description of what the binding matches, for display."""
        if self.type == "headers":
            return f"{self.match} of {json.encode(self.headers).decode()}"
        return "everything" if self.type == "fanout" else self.pattern or '""'


def split_routing_key(key: str) -> list[str]:
    """Return the dot-separated words of `key`. An empty key has none."""
    return key.split(".") if key else []


def split_pattern(pattern: str) -> list[str]:
    """Return the words of a topic `pattern`, with consecutive # wildcards collapsed into one."""
    return [
        word
        for value, group in groupby(split_routing_key(pattern))
        for word in ([value] if value == "#" else group)
    ]


class Router[Target]:
    """An index of bindings. A lookup's cost depends on the partial matches, not on their total."""

    def __init__(self, routes: Iterable[tuple[Binding, Target]]) -> None:
        self._targets: list[Target] = []
        by_exchange: defaultdict[str, dict[int, Binding]] = defaultdict(dict)
        for index, (binding, target) in enumerate(routes):
            self._targets.append(target)
            by_exchange[binding.exchange][index] = binding
        self._exchanges = {name: _BindingIndex(bindings) for name, bindings in by_exchange.items()}

    def route(self, exchange: str, key: str, headers: Mapping[str, Header]) -> list[Target]:
        """Return the target of each binding that matches, in the order of `routes`."""
        if bindings := self._exchanges.get(exchange):
            indexes = set(bindings.find_matches(key, headers))
            return [self._targets[index] for index in sorted(indexes)]
        return []


class _TopicNode:
    """A node of the trie of topic patterns."""

    __slots__ = ("binding_indexes", "children", "is_hash")

    def __init__(self, is_hash: bool) -> None:
        self.is_hash = is_hash
        self.children: dict[str, _TopicNode] = {}
        self.binding_indexes: list[int] = []


class _BindingIndex:
    """The bindings of one exchange, each identified by its index in the router."""

    def __init__(self, bindings: Mapping[int, Binding]) -> None:
        self._unconditional: list[int] = []
        self._by_key: defaultdict[str, list[int]] = defaultdict(list)
        self._topic_root = _TopicNode(is_hash=False)
        # A headers binding is indexed by a term, together with all the terms that it requires.
        self._by_term = defaultdict[_HeaderTerm, list[tuple[int, set[_HeaderTerm]]]](list)
        term_counts = Counter(term for binding in bindings.values() for term in _get_terms(binding))
        for index, binding in bindings.items():
            terms = _get_terms(binding)
            if binding.type == "direct":
                self._by_key[binding.pattern].append(index)
            elif binding.type == "topic":
                self._add_topic(binding.pattern, index)
            elif binding.type == "headers" and binding.match.startswith("any"):
                for term in terms:
                    self._by_term[term].append((index, set()))
            elif terms:
                self._by_term[min(terms, key=term_counts.__getitem__)].append((index, terms))
            else:
                self._unconditional.append(index)

    def find_matches(self, key: str, headers: Mapping[str, Header]) -> Iterator[int]:
        """Yield the index of each binding that matches, possibly more than once."""
        yield from self._unconditional
        yield from self._by_key.get(key, ())
        # All nodes that match the words so far advance together, so there is no backtracking.
        nodes = _add_hash_children([self._topic_root])
        for word in split_routing_key(key):
            children = [node.children.get(label) for node in nodes for label in (word, "*")]
            hash_nodes = (node for node in nodes if node.is_hash)
            nodes = _add_hash_children([*filter(None, children), *hash_nodes])
        for node in nodes:
            yield from node.binding_indexes
        terms = {_create_term(name, value) for name in headers for value in (headers[name], None)}
        for term in terms:
            candidates = self._by_term.get(term, ())
            yield from (index for index, required in candidates if required <= terms)

    def _add_topic(self, pattern: str, index: int) -> None:
        node = self._topic_root
        for word in split_pattern(pattern):
            node = node.children.setdefault(word, _TopicNode(is_hash=word == "#"))
        node.binding_indexes.append(index)


def _add_hash_children(nodes: list[_TopicNode]) -> set[_TopicNode]:
    """Return `nodes` and their # children, since # also matches zero words."""
    return {*nodes, *(node.children["#"] for node in nodes if "#" in node.children)}


def _create_term(name: str, value: Header) -> _HeaderTerm:
    return name, value, isinstance(value, bool)


def _get_terms(binding: Binding) -> set[_HeaderTerm]:
    includes_x_headers = binding.match.endswith("-with-x")
    return {
        _create_term(name, value)
        for name, value in binding.headers.items()
        if includes_x_headers or not name.startswith("x-")
    }
