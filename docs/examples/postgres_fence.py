"""A PostgreSQL row that refuses a stale holder, with SQLAlchemy.

It needs `sqlalchemy[asyncio]`, `psycopg` and DATABASE_URL, as in postgresql+psycopg://localhost/shop
"""

import asyncio
import os
from contextlib import asynccontextmanager

from redis.asyncio import Redis
from sqlalchemy import BigInteger, func, select, update
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from asynclock import Lock, LockLost

TIMEOUTS = {
    # Ends the transaction of a holder that is paused, and so unlocks its rows.
    "idle_in_transaction_session_timeout": "5s",
    # Bounds a statement, and the wait for a locked row too, so it must be the longer one.
    "statement_timeout": "15s",
}


class Base(DeclarativeBase):
    pass


class Stock(Base):
    __tablename__ = "example_stock"

    item: Mapped[str] = mapped_column(primary_key=True)
    quantity: Mapped[int]
    fence: Mapped[int] = mapped_column(BigInteger, default=0)


@asynccontextmanager
async def fenced(engine, lease, item):
    """Yield the item's row, in a transaction that has shut older leases out of it."""
    async with AsyncSession(engine, expire_on_commit=False) as session, session.begin():
        await session.execute(select(*(func.set_config(*each, True) for each in TIMEOUTS.items())))
        record = update(Stock).where(Stock.item == item, Stock.fence <= lease.fence)
        row = await session.scalar(record.values(fence=lease.fence).returning(Stock))
        if row is None:
            await session.get_one(Stock, item)  # raises if there is no such item
            raise LockLost(lease.name, f"the row {item!r} has seen a newer fence")
        yield row


async def stock_up(engine, item, quantity):
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    async with AsyncSession(engine) as session, session.begin():
        await session.merge(Stock(item=item, quantity=quantity))


async def main():
    engine = create_async_engine(os.environ["DATABASE_URL"])
    await stock_up(engine, "tea", 10)
    async with Redis.from_url(os.environ.get("REDIS_URL", "redis://localhost")) as redis:
        lock = Lock(redis, "stock:tea", wait=5)
        async with lock as old, fenced(engine, old, "tea") as tea:
            seen_by_old = tea.quantity

        async with lock as lease:
            async with fenced(engine, lease, "tea") as tea:
                quantity = tea.quantity
            try:  # the first holder's write arrives only now, as if its process had been paused
                async with fenced(engine, old, "tea") as tea:
                    tea.quantity = seen_by_old - 3
            except LockLost as error:
                print(f"The late write was refused: {error}")
            async with fenced(engine, lease, "tea") as tea:
                tea.quantity = quantity - 1
            print(tea.quantity, "left")
    await engine.dispose()


if __name__ == "__main__":
    asyncio.run(main())
