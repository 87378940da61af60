import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.processes import run

ROOT = Path(__file__).parents[2]
EXTRAS = ["opentelemetry", "fakeredis", "lupa", "typer", "rich", "fastapi", "starlette", "aiohttp"]

pytestmark = pytest.mark.plain_start


def python(*arguments, check=True, **options):
    command = [sys.executable, *map(str, arguments)]
    result = run(command, **options)
    assert not (check and result.returncode), result.stdout + result.stderr
    return result


def without(packages, code, **options):
    return python("-c", f"import sys; sys.modules |= dict.fromkeys({packages}); {code}", **options)


def test_importing_asynclock_loads_no_extra():
    # redis-py imports OpenTelemetry by itself where that is installed.
    code = (
        "import sys, redis.asyncio; before = set(sys.modules); import asynclock, asynclock.web;"
        "print(*set(sys.modules) - before)"
    )
    loaded = set(python("-c", code).stdout.split())
    assert "asynclock" in loaded
    assert not loaded & {"asynclock.otel", "asynclock.testing"}
    assert not {module.partition(".")[0] for module in loaded} & set(EXTRAS)


def test_the_core_imports_with_no_extra_installed():
    assert (
        without(EXTRAS, "import asynclock.web; print(asynclock.Lock.__name__)").stdout == "Lock\n"
    )


@pytest.mark.parametrize(
    ("extra", "missing"), [("otel", "opentelemetry"), ("testing", "fakeredis"), ("testing", "lupa")]
)
def test_a_missing_extra_gives_an_install_hint(extra, missing):
    error = without([missing], f"import asynclock.{extra}", check=False).stderr
    assert f'pip install ".[{extra}]"' in error.splitlines()[-1]
    assert error.count("Traceback") == 1


def test_a_wheel_has_the_scripts_and_works_outside_the_checkout(tmp_path, server):
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    shutil.unpack_archive(wheel, site, "zip")

    def data_files(root):
        found = [*root.glob("asynclock/**/*.lua"), *root.glob("asynclock/py.typed")]
        return {path.relative_to(root) for path in found}

    assert data_files(site) == data_files(ROOT) > {Path("asynclock/py.typed")}
    outside = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": site, "REDIS_URL": server.url}}
    origin = python("-c", "import asynclock; print(asynclock.__file__)", **outside).stdout
    assert origin.startswith(str(site))
    assert "savings: 200" in python(ROOT / "docs/examples/worker.py", **outside).stdout
