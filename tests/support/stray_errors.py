"""A plugin that fails a test during which a callback or a background task raised.

asyncio only logs such an error. pytest turns one that ends a thread, or that cannot be raised,
into a warning, and the project's configuration makes every warning an error.
"""

import logging

import pytest

LOGGERS = ("asyncio", "concurrent.futures")


class _Collector(logging.Handler):
    def __init__(self):
        super().__init__(logging.ERROR)
        self.errors = []

    def emit(self, record):
        self.errors.append(self.format(record))


_collector = _Collector()


def pytest_configure():
    for name in LOGGERS:
        logging.getLogger(name).addHandler(_collector)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown():
    """Looks after the last fixture has ended, so that closing the event loop counts too."""
    try:
        yield
    finally:
        errors, _collector.errors[:] = _collector.errors[:], []
    if errors:
        pytest.fail("\n\n".join(["A callback or a background task raised:", *errors]), False)


@pytest.fixture
def stray_errors():
    """The errors so far, as text. A test that provokes some asserts on them, and clears them."""
    return _collector.errors
