import hmac
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from typing import Annotated
from uuid import uuid4

from fastapi import APIRouter, Body, Depends, FastAPI, Header, HTTPException, Request, Response
from fastapi.responses import HTMLResponse
from sqlalchemy import select
from sqlalchemy.ext.asyncio import async_sessionmaker

import sendoff

from .app import create_app
from .database import Base, Import, SearchTerm, Sessions, open_engine
from .settings import Settings, load_settings
from .tasks import Row, import_products, request_id, send_report

MAX_IMPORT_ROWS = 10_000

router = APIRouter()


def create_site(settings: Settings | None = None) -> FastAPI:
    config = settings or load_settings()
    app = create_app(config)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncGenerator[dict[str, object]]:
        async with open_engine(config.database_url) as engine:
            async with engine.begin() as connection:
                await connection.run_sync(Base.metadata.create_all)
            yield {"sessions": async_sessionmaker(engine), "settings": config, "jobs": app}

    site = FastAPI(lifespan=lifespan)
    site.include_router(router)
    return site


async def authenticate(
    request: Request, response: Response, api_key: Annotated[str, Header()]
) -> str:
    """Return the tenant's name, and give the request an id that its jobs inherit."""
    request_id.set(uuid4().hex)
    response.headers["Request-Id"] = request_id.get()
    settings: Settings = request.state.settings
    for name, tenant in settings.tenants.items():
        if hmac.compare_digest(api_key.encode(), tenant.api_key.get_secret_value().encode()):
            return name
    raise HTTPException(401)


def get_sessions(request: Request) -> Sessions:
    sessions: Sessions = request.state.sessions
    return sessions


TenantName = Annotated[str, Depends(authenticate)]
Database = Annotated[Sessions, Depends(get_sessions)]


@router.post("/imports", status_code=202)
async def start_import(
    rows: Annotated[list[Row], Body(max_length=MAX_IMPORT_ROWS)],
    tenant: TenantName,
    sessions: Database,
) -> dict[str, int | None]:
    try:
        async with sessions.begin() as session:
            handle = await import_products.using(tx=session).aenqueue(tenant, rows)
            session.add(Import(tenant=tenant, job_id=handle.id))
    except sendoff.InvalidJob:
        raise HTTPException(413, "split the import into smaller ones") from None
    return {"id": handle.id}


@router.get("/imports/{job_id}", response_class=HTMLResponse)
async def render_progress_bar(job_id: int, tenant: TenantName, sessions: Database) -> str:
    """Return an HTML fragment for the page to poll."""
    async with sessions() as session:
        if not 0 < job_id < 2**63 or not await session.get(Import, (tenant, job_id)):
            raise HTTPException(404)
    handle = import_products.handle(job_id)
    state, progress = await handle.aget_state(), await handle.aget_progress()
    fraction = progress.completed / progress.total if progress and progress.total else 0
    fraction = 1 if state == "done" else fraction
    return f'<progress value="{fraction:g}" data-state="{state}"></progress>'


@router.get("/search")
async def search_products(term: str, tenant: TenantName, sessions: Database) -> list[str]:
    async with sessions() as session:
        query = select(SearchTerm.sku).filter_by(tenant=tenant, term=term.lower())
        return sorted(await session.scalars(query))


@router.put("/report-schedule", status_code=204)
async def set_report_schedule(
    cron: Annotated[str, Body(max_length=100)],
    time_zone: Annotated[str, Body(max_length=100)],
    tenant: TenantName,
    request: Request,
) -> None:
    app: sendoff.App = request.state.jobs
    try:
        await app.aupsert_schedule(
            f"report:{tenant}", cron, send_report.job(tenant), tz=time_zone, overlap="skip"
        )
    except sendoff.ConfigurationError as error:
        raise HTTPException(422, str(error)) from None


@router.delete("/report-schedule", status_code=204)
async def delete_report_schedule(tenant: TenantName, request: Request) -> None:
    app: sendoff.App = request.state.jobs
    await app.adelete_schedule(f"report:{tenant}")
