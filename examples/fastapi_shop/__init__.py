"""A shop whose welcome email is sent even if the server crashes right after responding.

    uvicorn examples.fastapi_shop.web:site
    curl -i --json '{"email": "ada@example.com"}' localhost:8000/signup

It uses the database at DATABASE_URL, such as postgresql+asyncpg://localhost/shop, or else SQLite,
and the SMTP server at SMTP_HOST:SMTP_PORT. With DASHBOARD_TOKEN set, /jobs?token=... is the
dashboard. It needs fastapi, email-validator, sqlalchemy[asyncio], aiosqlite or asyncpg, and
sendoff[dashboard].
"""
