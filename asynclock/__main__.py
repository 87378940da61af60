"""The `asynclock` command."""

import sys
from importlib.util import find_spec


def main() -> None:
    if not (find_spec("typer") and find_spec("rich")):
        sys.exit('asynclock: the command needs the cli extra: pip install ".[cli]" in a checkout')
    from ._cli.commands import execute

    sys.exit(execute())


if __name__ == "__main__":
    main()
