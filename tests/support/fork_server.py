"""Imports the modules that its arguments name, and then forks Python programs on request.

See tests/support/processes.py, which starts it with a socket as its standard input. A request is
four descriptors on that socket: a connection to the test, and the program's standard streams.
"""

import builtins
import gc
import os
import runpy
import socket
import sys
import warnings
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from types import ModuleType


def serve():
    """Returns only in a fork, with the descriptors of a request."""
    with socket.socket(fileno=os.dup(0)) as requests:
        while True:
            message, descriptors, *_ = socket.recv_fds(requests, 1, 4)
            with suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
            if not message:
                os._exit(0)
            if not os.fork():
                return descriptors
            for descriptor in descriptors:
                os.close(descriptor)


def become_program(test, streams):
    """Returns the program's arguments in one more fork. This process stays behind to report the
    exit status, since the test cannot wait for a process that is not its child."""
    if pid := os.fork():
        try:
            for descriptor in streams:
                os.close(descriptor)
            test.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    with test:
        arguments, directory, environment, has_own_session = test.recv()
        if has_own_session:
            os.setsid()
        os.chdir(directory)
        os.environ.clear()
        os.environ.update(environment)
        test.send(os.getpid())
    return arguments


def run(arguments):
    """Do what `python` does with these arguments."""
    match arguments:
        case ["-W", option, *rest]:
            action, _, category = option.partition("::")
            warnings.simplefilter(action, getattr(builtins, category or "Warning"))
            run(rest)
        case ["-c", source, *rest]:
            sys.path[0], sys.argv = "", ["-c", *rest]
            main = sys.modules["__main__"] = ModuleType("__main__")
            exec(source, vars(main))
        case ["-m", module, *rest]:
            sys.path[0], sys.argv = os.getcwd(), ["-m", *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_]:
            sys.path[0], sys.argv = os.path.dirname(os.path.abspath(script)), arguments
            runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with suppress(ImportError):  # A program that needs the module will report that itself.
            import_module(name)
    gc.freeze()
    connection, *streams = serve()
    run(become_program(Connection(connection), streams))
