import os
import secrets
from pathlib import Path
from typing import Any

INSTALLED_APPS = ["sendoff.contrib.django", "shop"]
MIDDLEWARE = ["sendoff.contrib.django.middleware.QueueFullMiddleware"]
TASKS = {"default": {"BACKEND": "sendoff.contrib.django.Backend", "QUEUES": ["default", "mail"]}}

DATABASES: dict[str, dict[str, Any]] = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": Path(__file__).resolve().parents[1] / "shop.db",
        "OPTIONS": {"transaction_mode": "IMMEDIATE"},
    }
}
if name := os.environ.get("PGDATABASE"):
    # libpq reads PGHOST, PGPORT, PGUSER and PGPASSWORD by itself.
    DATABASES["default"] = {"ENGINE": "django.db.backends.postgresql", "NAME": name}

MAILERS = {
    "default": {
        "BACKEND": "django.core.mail.backends.smtp.EmailBackend",
        "OPTIONS": {
            "host": os.environ.get("SMTP_HOST", "127.0.0.1"),
            "port": int(os.environ.get("SMTP_PORT", "1025")),
            "timeout": 10,
        },
    }
}
MAIL_CAPACITY = int(os.environ.get("MAIL_CAPACITY", "1000"))

ROOT_URLCONF = "shop.urls"
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
# The shop signs nothing, so the key can change at each start.
SECRET_KEY = secrets.token_urlsafe()
