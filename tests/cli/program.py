"""A command to run under the lock: `program.py ROLE...` is one process for each role.

Each writes its pid, and then the name of each signal that it gets, to a file named for its role.
Only SIGUSR2 and SIGKILL end one, and SIGTERM a "polite" one. The first forks the others.
"daemon" gets away by setsid and a double fork, and "leader" starts a process group.
"""

import os
import signal
import sys

NOTED = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
NOTED |= {signal.SIGUSR1, signal.SIGUSR2}


def play(role):
    if role == "daemon":
        os.setsid()
        if os.fork():
            os._exit(0)
    elif role == "leader":
        os.setpgid(0, 0)
    with open(role, "w", buffering=1) as notes:
        notes.write(f"{os.getpid()}\n")
        while True:
            number = signal.sigwait(NOTED)
            notes.write(f"{signal.Signals(number).name}\n")
            if number == signal.SIGUSR2 or (number, role) == (signal.SIGTERM, "polite"):
                os._exit(0)


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, NOTED)
    first, *others = sys.argv[1:]
    for other in others:
        if not os.fork():
            play(other)
    play(first)
