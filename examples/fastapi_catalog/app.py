from collections.abc import AsyncIterator

import httpx
from sqlalchemy.ext.asyncio import async_sessionmaker

import sendoff

from .database import open_engine
from .settings import Settings, load_settings
from .tasks import registry


def create_app(settings: Settings | None = None) -> sendoff.App:
    config = settings or load_settings()
    app = sendoff.App(config.database_url)
    app.include_registry(registry)

    @app.worker_lifespan
    async def open_resources() -> AsyncIterator[dict[str, object]]:
        async with open_engine(config.database_url) as engine, httpx.AsyncClient() as client:
            sessions = async_sessionmaker(engine)
            yield {"sessions": sessions, "http_client": client, "tenants": config.tenants}

    return app
