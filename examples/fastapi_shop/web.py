import os
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Body, FastAPI, Response
from pydantic import EmailStr
from sqlalchemy import select
from sqlalchemy.exc import IntegrityError

from sendoff.contrib.starlette import exception_handlers
from sendoff.dashboard import Dashboard, Token

from .database import Base, Customer, engine, sessions
from .tasks import app, welcome


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncGenerator[None]:
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    async with app.worker():
        yield
    await engine.dispose()


site = FastAPI(lifespan=lifespan, exception_handlers=exception_handlers)
if secret := os.environ.get("DASHBOARD_TOKEN"):
    site.mount("/jobs", Dashboard(app, auth=Token(secret)))


@site.post("/signup", status_code=201)
async def sign_up(
    email: Annotated[EmailStr, Body(embed=True)], response: Response
) -> dict[str, int]:
    try:
        # The customer and the job commit together. A full queue rolls both back, and returns 429.
        async with sessions.begin() as session:
            session.add(customer := Customer(email=email))
            await session.flush()
            await welcome.using(tx=session).aenqueue(customer.id)
    except IntegrityError:
        response.status_code = 200
        async with sessions() as session:
            customer = (await session.scalars(select(Customer).filter_by(email=email))).one()
    return {"id": customer.id}
