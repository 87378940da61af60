"""The collector may end a block or a lease on any thread, and as the interpreter exits."""

import pytest

from tests.sync.test_processes import run_program  # noqa: F401

GENERATORS = {
    "a block": """
    def rows():
        try:
            with sync.Lock(redis, name, ttl=90):
                yield
        finally:
            closed()
    """,
    "a lease": """
    def rows():
        lease = sync.Lock(redis, name, ttl=90).acquire()
        try:
            yield
        finally:
            lease.release()
            closed()
    """,
}
generators = pytest.mark.parametrize("generator", GENERATORS.values(), ids=GENERATORS)


@generators
def test_a_generator_left_open_at_exit_releases_and_lets_the_process_end(
    run_program,  # noqa: F811
    leftovers,
    generator,
):
    program = """
    def closed(write=os.write, is_finalizing=sys.is_finalizing):
        write(1, b"finalizing" if is_finalizing() else b"early")

    stream = rows()
    next(stream)
    """
    assert run_program(generator + program) == ["finalizing"]
    assert not leftovers()


@generators
def test_a_generator_collected_on_the_background_thread_releases_and_stops_nothing(
    run_program,  # noqa: F811
    generator,
):
    program = """
    import gc, logging, threading
    from asynclock._core import background

    def closed():
        print(threading.current_thread().name)

    logging.disable()  # a lease counts as dropped before the generator around it is closed
    gc.disable()
    cycle = [rows()]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    background.current().post(gc.collect)
    sync.Lock(redis, name).locked()
    with sync.Lock(redis, name, wait=1):
        print("free")
    """
    assert run_program(generator + program) == ["asynclock", "free"]
