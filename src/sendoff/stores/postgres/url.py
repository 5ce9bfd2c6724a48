"""Converts a libpq or SQLAlchemy URL to libpq's connection parameters."""

import re
from typing import Any
from urllib.parse import quote, unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from sendoff.errors import ConfigurationError

# They tune the application's driver, and do not affect which server is reached or how securely.
_DRIVER_PARAMETERS = {
    "async_fallback",
    "command_timeout",
    "max_cacheable_statement_size",
    "max_cached_statement_lifetime",
    "prepare_threshold",
    "prepared_statement_cache_size",
    "statement_cache_size",
}
_LIBPQ_NAMES = {"ssl": "sslmode", "timeout": "connect_timeout", "database": "dbname"}
_SSL_MODES = {"true": "require", "false": "disable"}
_HOST_AND_PORT = re.compile(r"(?:\[(.*)\]|([^:]*))(?::(\d+))?")


def parse_url(url: str) -> dict[str, Any]:
    """Return libpq's parameters. An error never quotes `url`, which may hold a password."""
    # SQLAlchemy leaves spaces in a password unescaped.
    base, _, query = url.replace(" ", "%20").partition("?")
    try:
        parameters: dict[str, Any] = conninfo_to_dict(f"{base}?{_translate_query(query)}")
    except psycopg.Error, UnicodeError:
        parameters = {"port": "unreadable"}
    # An unescaped password is parsed as part of the host, the port or the database name.
    has_misplaced_password = "@" in parameters.get("host", "") + parameters.get("dbname", "")
    if has_misplaced_password or parameters.get("port", "").strip("0123456789,"):
        raise ConfigurationError(
            "the PostgreSQL URL cannot be read: write postgresql://user:password@host:5432/name, "
            "with only libpq's parameters, and percent-encode any @ / ? # or % in the password"
        )
    return parameters


def _translate_query(query: str) -> str:
    """Rewrite the parameters of SQLAlchemy and asyncpg in `query` as libpq's."""
    fields, hosts, ports = [], [], []
    for field in filter(None, query.split("&")):
        name, separator, value = field.partition("=")
        name = _LIBPQ_NAMES.get(name, name)
        if name == "sslmode":
            value = _SSL_MODES.get(value.lower(), value)
        elif name == "options":
            # SQLAlchemy writes the space before a flag, and after -c, as a plus sign.
            value = re.sub(r"(?<=-c)\+|\+(?=-)", "%20", value)
        if name == "host":
            hosts.append(_split_host(unquote(value)))
        elif name == "port":
            ports.append(value)
        elif name not in _DRIVER_PARAMETERS:
            fields.append(name + separator + value)
    # SQLAlchemy repeats host=name:port for each server, where libpq would keep only the last.
    if hosts:
        fields.append("host=" + ",".join(quote(host) for host, _ in hosts))
    if any(port for _, port in hosts):
        ports = [port for _, port in hosts]
    if ports:
        fields.append("port=" + ",".join(ports))
    return "&".join(fields)


def _split_host(address: str) -> tuple[str, str]:
    match = _HOST_AND_PORT.fullmatch(address)
    return (match[1] or match[2] or "", match[3] or "") if match else (address, "")
