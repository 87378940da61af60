"""The logger, and the hook that `asynclock.otel` fills."""

import logging
from typing import Protocol

log = logging.getLogger("asynclock")


class Trace(Protocol):
    """Follows one acquisition."""

    def failed(self, error: BaseException) -> None: ...
    def granted(self, fence: int) -> None: ...
    def entered(self) -> object: ...
    def exited(self, entry: object) -> None: ...
    def ended(self, loss: str | None) -> None: ...


class Observer(Protocol):
    def waiting(self, kind: str, name: str) -> Trace: ...
    def renewed(self, seconds: float) -> None: ...


observer: Observer | None = None
