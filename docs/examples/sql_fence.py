"""A SQL row that refuses a stale holder. Run it with REDIS_URL set, or Redis on localhost."""

import asyncio
import os
import sqlite3
from contextlib import closing

from redis.asyncio import Redis

from asynclock import Lease, Lock, LockLost

SCHEMA = """
CREATE TABLE stock (
    item     VARCHAR(100) PRIMARY KEY,
    quantity INTEGER NOT NULL,
    fence    BIGINT NOT NULL DEFAULT 0
)
"""


def record_fence(db: sqlite3.Connection, lease: Lease, item: str) -> None:
    """Shut older leases out of the row, and lock it until the transaction ends."""
    row = {"item": item, "fence": lease.fence}
    update = "UPDATE stock SET fence = :fence WHERE item = :item AND fence <= :fence"
    if db.execute(update, row).rowcount:
        return
    if db.execute("SELECT 1 FROM stock WHERE item = :item", row).fetchone() is None:
        raise KeyError(item)
    raise LockLost(lease.name, f"the row {item!r} has seen a newer fence")


def read(db: sqlite3.Connection, lease: Lease, item: str) -> int:
    with db:
        record_fence(db, lease, item)
        select = "SELECT quantity FROM stock WHERE item = :item"
        return db.execute(select, {"item": item}).fetchone()[0]


def write(db: sqlite3.Connection, lease: Lease, item: str, quantity: int) -> None:
    with db:
        record_fence(db, lease, item)
        update = "UPDATE stock SET quantity = :quantity WHERE item = :item"
        db.execute(update, {"item": item, "quantity": quantity})


async def main(db: sqlite3.Connection) -> None:
    db.execute(SCHEMA)
    db.execute("INSERT INTO stock (item, quantity) VALUES ('tea', 10)")
    redis = Redis.from_url(os.environ.get("REDIS_URL", "redis://localhost"))
    lock = Lock(redis, "stock:tea", wait=5)

    async with lock as old:
        seen_by_old = read(db, old, "tea")

    async with lock as lease:
        quantity = read(db, lease, "tea")
        try:  # the first holder's write arrives only now, as if its process had been paused
            write(db, old, "tea", seen_by_old - 3)
        except LockLost as error:
            print(f"The late write was refused: {error}")
        write(db, lease, "tea", quantity - 1)
        print(read(db, lease, "tea"), "left")


if __name__ == "__main__":
    with closing(sqlite3.connect(":memory:")) as connection:
        asyncio.run(main(connection))
