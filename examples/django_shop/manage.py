"""A shop whose welcome email is sent even if the server crashes right after responding.

python manage.py migrate
python manage.py sendoff worker &
gunicorn shop.wsgi --preload --workers 2
curl -i -d email=ada@example.com localhost:8000/signup

It uses SQLite, or PostgreSQL if PGDATABASE is set, and the SMTP server at SMTP_HOST:SMTP_PORT.
"""

import os

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
    execute_from_command_line()
