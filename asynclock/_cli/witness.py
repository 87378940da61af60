"""Tells a signal that went to our whole process group from one that went to us alone.

The command shares the group, so it already has the first kind (Ctrl-C, `kill %1`, a hang-up),
and passing that on would double it. A signal does not say which kind it is, so an idle shell
sits in the group and notes what it gets.
"""

from collections import Counter
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from subprocess import DEVNULL

import anyio
from anyio.abc import Process

# It prints the number of each signal, and a 0 for each line read. A signal interrupts `read`.
_TRAP = "trap 'echo {0:d}; hit=1' {0:d}; "
_LOOP = 'trap "" TSTP TTIN TTOU; while hit=; read _ && echo 0 || [ "$hit" ]; do :; done'


class Witness:
    def __init__(self, shell: Process) -> None:
        self._shell = shell
        self._seen: Counter[int] = Counter()

    async def saw(self, number: int) -> bool:
        """Whether the group got this signal. Ask once for each time that we got it."""
        assert self._shell.stdin and self._shell.stdout
        with suppress(anyio.EndOfStream, anyio.BrokenResourceError, anyio.ClosedResourceError):
            with anyio.move_on_after(1):
                await self._shell.stdin.send(b"\n")
                while not self._seen[0]:
                    self._seen.update(map(int, (await self._shell.stdout.receive()).split()))
                self._seen[0] -= 1
        if not self._seen[number]:
            return False
        self._seen[number] -= 1
        return True


@asynccontextmanager
async def watching(signals: Collection[int]) -> AsyncIterator[Witness]:
    script = "".join(map(_TRAP.format, signals)) + _LOOP
    async with await anyio.open_process(["/bin/sh", "-c", script], stderr=DEVNULL, env={}) as shell:
        witness = Witness(shell)
        await witness.saw(-1)  # by its first answer, its traps are set
        yield witness
        with suppress(ProcessLookupError):
            shell.kill()  # it may have been stopped
