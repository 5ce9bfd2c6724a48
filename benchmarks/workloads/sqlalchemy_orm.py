"""What an enqueue through SQLAlchemy costs, against inserting one row through its ORM."""

import asyncio
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import sendoff
from benchmarks.subjects import SubjectConfig
from benchmarks.workloads import Metrics, Workload
from benchmarks.workloads.writes import count_jobs, handle, time_writes

ASYNC_DRIVERS = ("asyncpg", "aiosqlite")


@dataclass(frozen=True)
class SqlalchemyWrite(Workload):
    """Each write has a session and a commit of its own, as in a web request."""

    kind: Literal["job", "row"]
    driver: str

    def measure(self, config: SubjectConfig, url: str, scale: float) -> Metrics:
        from sqlalchemy import create_engine
        from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
        from sqlalchemy.orm import sessionmaker

        row, count_rows = _create_table(url)
        is_job, driver_url = self.kind == "job", url.replace("://", f"+{self.driver}://")
        count = partial(count_jobs, url) if is_job else count_rows

        def write_each(sessions: Any, numbers: range) -> None:
            for number in numbers:
                with sessions.begin() as session:
                    if is_job:
                        task.using(tx=session).enqueue(number)
                    else:
                        session.add(row(number=number))

        async def awrite_each(sessions: Any, numbers: range) -> None:
            for number in numbers:
                async with sessions.begin() as session:
                    if is_job:
                        await task.using(tx=session).aenqueue(number)
                    else:
                        session.add(row(number=number))

        with closing(sendoff.App(url)) as app, asyncio.Runner() as loop:
            task = app.task(handle)
            # This puts a SQLite file in WAL mode, for the rows too.
            app.status()
            if self.driver not in ASYNC_DRIVERS:
                sessions = sessionmaker(create_engine(driver_url))
                return time_writes(partial(write_each, sessions), count, scale)
            engine = create_async_engine(driver_url)
            awrite = partial(awrite_each, async_sessionmaker(engine))
            try:
                return time_writes(lambda numbers: loop.run(awrite(numbers)), count, scale)
            finally:
                loop.run(engine.dispose())


def _create_table(url: str) -> tuple[Any, Any]:
    """A mapped class, and a function that counts its rows."""
    from sqlalchemy import NullPool, create_engine, func, select
    from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

    class Base(DeclarativeBase):
        pass

    class Row(Base):
        __tablename__ = "rows"

        id: Mapped[int] = mapped_column(primary_key=True)
        number: Mapped[int]

    def count() -> int:
        with engine.connect() as connection:
            return connection.execute(select(func.count(Row.id))).scalar_one()

    engine = create_engine(url, poolclass=NullPool)
    Base.metadata.create_all(engine)
    return Row, count
