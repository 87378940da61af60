"""Pairs each exit from a block with its own entry.

Any number of blocks may be open on one lock object, as when tasks share a semaphore. Python tells
`__exit__` nothing about which of them is ending, and the running task does not say either: one
task may close a generator or an exit stack that another task opened. An exit that ended the wrong
entry would leave that body running with no lock.

But `with`, `async with` and the exit stacks all look the exit method up *before* they enter, and
keep what they find until they leave. So the exit method is a descriptor. Each lookup makes a new
`Pairing` and offers it, through a context variable, to the entry that follows. The entry puts its
block into the pairing, and the exit finds it there.

Code that calls the two methods by hand, as a wrapper or a subclass may, looks the exit up only as
it leaves. Such an entry finds no offer, and is listed on the lock object. So is one whose
`__aexit__` was looked up in a plain function, which makes no offer. An exit that has no block ends
the only entry on that list. Where there are several, calls by hand pair like brackets within one
task, generator or thread. Where that does not single one out, the exit raises and ends none.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn, Protocol, TypeVar
from weakref import ref


class Entry(Protocol):
    """A block, as far as its pairing is concerned."""

    def statement_ended(self, watch: object, /) -> None:
        """Its `with` statement is over, and the exit did not run. Called on any thread."""

    def stack_dropped(self, watch: object, /) -> None:
        """Its exit stack was dropped while still open. Called on any thread."""


class Manager(Protocol):
    """A lock or a lease. Its list has the open blocks that were entered by hand, oldest first."""

    _entered_by_hand: list[Any]


class Pairing:
    """What one lookup of the exit method and the entry that follows it have in common.

    A subclass fills these fields, and puts itself in `offer`, as it is made.
    """

    __slots__ = ("__weakref__", "_watch", "block", "manager", "on_offer", "owner")

    manager: Any  # None for an exit stack, which looks the method up on the class
    owner: type
    on_offer: bool
    block: Any

    def bind(self, block: Entry, exit: object) -> None:
        """Make it end `block`, and have the block told if `exit` is dropped unused. That is what
        the lookup has returned: this object, or one that leads to it.

        The watch is kept here, where only `exit` leads to it. So it is silent when the garbage
        collector takes both with a suspended generator, whose cleanup and exit are still to run.
        """
        self.block = block
        is_stack = self.manager is None
        self._watch: object = ref(exit, block.stack_dropped if is_stack else block.statement_ended)

    def unbind(self) -> None:
        """The exit has got far enough to end the block whatever happens next."""
        self.on_offer = False
        self.block = self._watch = None


P = TypeVar("P", bound=Pairing)

# It is weak, so that a lookup that nobody keeps, such as that of `hasattr`, offers nothing.
offer: ContextVar[ref[Pairing] | None] = ContextVar("asynclock exit", default=None)


class ExitMethod:
    """Stands in a class as `__exit__` or `__aexit__`. `look_up` makes the exit for each lookup.

    Whoever looks it up on the class passes the manager to the exit, as to any method.
    """

    def __init__(self, look_up: Callable[[object, type], object]) -> None:
        self._look_up = look_up

    def __get__(self, manager: object, owner: type) -> object:
        return self._look_up(manager, owner)


def claim_exit(manager: Manager, kind: type[P]) -> P | None:
    """The pairing that was just made for an entry into `manager`, if one was."""
    weak = offer.get()
    pairing = None if weak is None else weak()
    if type(pairing) is not kind or not pairing.on_offer:
        return None
    if pairing.manager is manager or (pairing.manager is None and pairing.owner is type(manager)):
        pairing.on_offer = False
        return pairing
    return None


def entered_by_hand(manager: Manager) -> list[Any]:
    return manager._entered_by_hand  # noqa: SLF001


def refuse_exit(manager: object, between: str, instead: str) -> NoReturn:
    raise RuntimeError(
        f"cannot tell which entry into {manager!r} this exit ends, so none is released."
        f" To pass a lock between {between}, use {instead}"
    )
