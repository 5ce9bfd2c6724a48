"""The settings of the project under test, in this process and in those that it starts."""

from urllib.parse import urlsplit

BACKEND = "sendoff.contrib.django.Backend"
TASKS = {
    "default": {"BACKEND": BACKEND, "QUEUES": ["default", "other"]},
    "immediate": {"BACKEND": "django.tasks.backends.immediate.ImmediateBackend", "QUEUES": []},
}


def build_database_settings(url):
    parts = urlsplit(url)
    if parts.scheme == "sqlite":
        return {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": parts.path[1:],
            "OPTIONS": {"transaction_mode": "IMMEDIATE", "timeout": 30},
        }
    return {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": parts.path[1:],
        "HOST": parts.hostname,
        "PORT": parts.port,
        "USER": parts.username,
    }
