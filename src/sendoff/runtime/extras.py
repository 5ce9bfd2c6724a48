"""Names the extra to install when an optional library is missing."""

from importlib.util import find_spec

from sendoff.errors import ConfigurationError

_MODULES_BY_EXTRA = {
    "dashboard": ("jinja2", "litestar", "uvicorn"),
    "files": ("boto3",),
    "hub": ("litestar", "uvicorn"),
    "hub-client": ("httpx",),
    "metrics": ("prometheus_client",),
    "rabbitmq": ("aio_pika", "uvloop"),
    "reload": ("watchfiles",),
}


def require_extra(feature: str, extra: str) -> None:
    """Raise ConfigurationError if a library of `extra`, which `feature` needs, is missing."""
    for module in _MODULES_BY_EXTRA[extra]:
        if not find_spec(module):
            raise ConfigurationError(
                f"{feature} needs {module.replace('_', '-')}: "
                f'install Sendoff with its extra, as "sendoff[{extra}]"'
            )
