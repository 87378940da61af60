"""The logger, and the hook that `asynclock.otel` fills."""

import logging
import traceback
from typing import Any, Protocol

from .errors import Loss


class _Log(logging.LoggerAdapter[logging.Logger]):
    """Never raises. Logging contains a handler's failure, but not a filter's."""

    def log(self, *args: Any, **options: Any) -> None:
        try:
            super().log(*args, stacklevel=2, **options)
        except Exception:
            traceback.print_exc()


log = _Log(logging.getLogger("asynclock"))


class Trace(Protocol):
    """Follows one acquisition."""

    def failed(self, error: BaseException) -> None: ...
    def granted(self, fence: int) -> None: ...
    def entered(self) -> object: ...
    def exited(self, entry: object) -> None: ...
    def lost(self) -> None: ...
    def ended(self, loss: Loss | None) -> None: ...


class Observer(Protocol):
    def waiting(self, kind: str, name: str) -> Trace: ...
    def renewed(self, seconds: float) -> None: ...


observer: Observer | None = None
