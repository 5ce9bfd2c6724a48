"""A product catalog for many tenants, with imports, a search index, webhooks and reports.

    export TENANTS='{"acme": {"api_key": "...", "webhook_url": "...", "webhook_secret": "..."}}'
    uvicorn --factory examples.fastapi_catalog.web:create_site
    sendoff worker --factory examples.fastapi_catalog.app:create_app

It uses the database at DATABASE_URL, such as postgresql+asyncpg://localhost/catalog, or else
SQLite. It needs fastapi, httpx, sqlalchemy[asyncio], and aiosqlite or asyncpg.
"""
