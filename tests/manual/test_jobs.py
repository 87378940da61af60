"""The programs that use Once, on real APScheduler and real Celery, with `kill -9` in mid-job."""

import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from queue import Queue
from threading import Thread

from celery import Celery
from redis import Redis

from asynclock import sync
from verify.rig.servers import until

PIPED = {"stdout": subprocess.PIPE, "text": True}


def test_three_schedulers_lose_and_repeat_no_period_when_one_is_killed(start):
    lines = Queue()

    def follow(replica):
        for line in replica.process.stdout:
            lines.put((replica, *line.split()))

    def next_line():
        """Any but "scheduled"."""
        while len(line := lines.get(timeout=60)) < 3:
            scheduled.append(time.time())
        return line[0], line[1], int(line[2])

    scheduled, replicas = [], [start("run_once.py", **PIPED) for _ in range(3)]
    followers = [Thread(target=follow, args=[replica]) for replica in replicas]
    for follower in followers:
        follower.start()
    try:
        victim, word, period = next_line()
        while not (word == "start" and len(scheduled) == 3 and period * 3 > max(scheduled)):
            victim, word, period = next_line()
        victim.process.kill()
        after = [next_line()[1:] for _ in range(4)]
    finally:
        for replica, follower in zip(replicas, followers, strict=True):
            replica.process.kill()
            follower.join()
    assert after == [("start", period), ("end", period), ("start", period + 1), ("end", period + 1)]


def test_celery_sends_one_invoice_though_its_task_is_doubled_and_killed(server, start):
    def holder_and_waiter():
        snapshot = lock.inspect()
        return snapshot.waiters and snapshot.holders

    options = ["--concurrency=2", "--prefetch-multiplier=1", "--without-mingle", "--without-gossip"]
    start("-m", "celery", "-A", "celery_once", "worker", *options)
    lock = sync.Lock(Redis(port=server.port), "invoice:42")
    with Celery(broker=server.url, backend=server.url, set_as_current=False) as celery:
        tasks = [celery.send_task("celery_once.send_invoice", [42]) for _ in range(2)]
        (holder,) = until(holder_and_waiter, timeout=60)
        os.kill(holder.pid, signal.SIGKILL)  # a child of the worker that this test started
        assert not server.admin.exists("example:outbox")
        assert [task.get(timeout=60) for task in tasks] == [1, 1]
        del tasks  # their finalizers talk to the server
        # Celery leaves these to the garbage collector, which warns of each open socket.
        celery.backend.client.connection_pool.disconnect()
        celery.pool.force_close_all()
    assert server.admin.lrange("example:outbox", 0, -1) == ["42"]


def test_one_of_many_callers_computes(run):
    with ThreadPoolExecutor() as threads:
        first, second = threads.map(run, ["compute_once.py"] * 2)
    computing, *reports = sorted(first + second)
    assert (computing, len(reports), len(set(reports))) == ("computing", 20, 1)


def test_an_interactive_call_passes_the_backlog(run):
    lines = run("priority.py")
    asked, served = lines.index("asking"), lines.index("interactive")
    # The batch call in the queue goes first, and those that were being granted as it asked.
    assert served - asked - 1 <= 3
    assert lines[served:].count("batch") >= 10


def test_a_job_with_a_ticket_is_finished_once_after_its_worker_dies(run, start):
    (job,) = run("redelivery.py", "request")
    first = start("redelivery.py", "worker", job, **PIPED)
    assert first.process.stdout.readline() == "exporting\n"
    first.process.kill()
    assert run("redelivery.py", "worker", job) == ["exporting", "done"]
    assert run("redelivery.py", "worker", job) == ["done"]
    assert run("redelivery.py", "request") != [job]
