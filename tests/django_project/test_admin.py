import shutil
from pathlib import Path

import pytest

from tests.django_project.settings import TASKS, build_database_settings

DJANGO_APPS = ("admin", "auth", "contenttypes", "messages", "sessions")
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
CONTEXT_PROCESSORS = [
    "django.template.context_processors.request",
    "django.contrib.auth.context_processors.auth",
    "django.contrib.messages.context_processors.messages",
]


@pytest.mark.stores("sqlite", "postgres")
def test_dashboard_is_behind_the_admins_login_and_permissions(project, url):
    settings = {
        "INSTALLED_APPS": [
            *(f"django.contrib.{name}" for name in DJANGO_APPS),
            "sendoff.contrib.django",
        ],
        "DATABASES": {"default": build_database_settings(url) | {"ATOMIC_REQUESTS": True}},
        "MIDDLEWARE": MIDDLEWARE,
        "TEMPLATES": [
            {
                "BACKEND": "django.template.backends.django.DjangoTemplates",
                "APP_DIRS": True,
                "OPTIONS": {"context_processors": CONTEXT_PROCESSORS},
            }
        ],
        "ROOT_URLCONF": "urls",
        "SECRET_KEY": "none",
        "STATIC_URL": "static/",
        "TASKS": TASKS,
    }
    project.write_file("settings.py", f"globals().update({settings})")
    project.write_file(
        "urls.py",
        """
        from django.contrib import admin
        from django.urls import path

        urlpatterns = [path("admin/", admin.site.urls)]
        """,
    )
    shutil.copy(Path(__file__).with_name("admin_suite.py"), project.directory)
    result = project.run_python("-m", "django", "test", "admin_suite", "--settings=settings")
    assert result.returncode == 0, result.stderr
    assert "Ran 5 tests" in result.stderr
