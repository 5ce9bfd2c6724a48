from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager

from sqlalchemy import BigInteger
from sqlalchemy.ext.asyncio import (
    AsyncEngine,
    AsyncSession,
    async_sessionmaker,
    create_async_engine,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

import sendoff

type Sessions = async_sessionmaker[AsyncSession]


class Base(DeclarativeBase):
    pass


class Product(Base):
    __tablename__ = "products"

    tenant: Mapped[str] = mapped_column(primary_key=True)
    sku: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str]


class SearchTerm(Base):
    __tablename__ = "search_terms"

    tenant: Mapped[str] = mapped_column(primary_key=True)
    term: Mapped[str] = mapped_column(primary_key=True)
    sku: Mapped[str] = mapped_column(primary_key=True)


class Import(Base):
    """Records which tenant may see a job, since job ids are sequential."""

    __tablename__ = "imports"

    tenant: Mapped[str] = mapped_column(primary_key=True)
    job_id: Mapped[int] = mapped_column(BigInteger, primary_key=True)


@asynccontextmanager
async def open_engine(url: str) -> AsyncGenerator[AsyncEngine]:
    engine = sendoff.configure_sqlite(create_async_engine(url))
    try:
        yield engine
    finally:
        await engine.dispose()
