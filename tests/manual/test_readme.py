"""The README's example as it stands, with default settings, on the servers that it names."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

from tests.manual.test_packaging import ROOT, python
from verify.rig.proxy import Proxy
from verify.rig.servers import Server, free_port

EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
TURNS = r"(\w+) enters with fence (\d+)\n\1 leaves\n(\w+) enters with fence (\d+)\n\3 leaves\n"


@pytest.fixture(autouse=True)
def no_grace_period(monkeypatch):
    """Replaces the fixture that turns the grace period off."""
    monkeypatch.delenv("ASYNCLOCK_RESTART_GRACE", raising=False)


def log_of_example(variables):
    """Runs it, and checks that the two workers took turns."""
    result = python("-W", "error", "-c", EXAMPLE, env=os.environ | variables)
    turns = re.fullmatch(TURNS, result.stdout)
    assert turns, result.stdout
    assert int(turns[2]) < int(turns[4])
    return result.stderr


@pytest.fixture
def docker(server, stack):
    """The environment for a new server whose port is forwarded."""
    return {"REDIS_URL": stack.enter_context(Proxy(server.port, aged=False)).url}


@pytest.fixture
def managed(stack):
    """The environment for a remote server with TLS, a password, eviction and no CONFIG."""
    config = 'maxmemory 100mb\nmaxmemory-policy volatile-lru\nrename-command CONFIG ""'
    server = Server("--requirepass", "secret", "--tls-auth-clients", "no", config=config)
    port, pem, ca = free_port(server), server.directory / "server.pem", server.directory / "ca.pem"
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert(server.host).private_key_and_cert_chain_pem.write_to_path(pem)
    server.args += map(str, ["--tls-port", port, "--tls-cert-file", pem, "--tls-key-file", pem])
    stack.enter_context(server)
    route = stack.enter_context(Proxy(port))
    return {"REDIS_URL": f"rediss://:secret@{route.host}:{route.port}", "SSL_CERT_FILE": str(ca)}


@pytest.mark.plain_start
def test_it_runs_silently_on_a_new_local_server(server):
    assert log_of_example({"REDIS_URL": server.url}) == ""


def test_only_the_first_run_on_a_remote_server_pauses_and_it_says_why(docker, managed):
    with ThreadPoolExecutor() as threads:
        for log in threads.map(log_of_example, [docker, managed]):
            assert re.fullmatch(r"locks are paused: .*ASYNCLOCK_RESTART_GRACE=0\n", log)
        assert list(threads.map(log_of_example, [docker, managed])) == ["", ""]


def test_the_variable_spares_a_throwaway_server_the_pause(docker):
    assert log_of_example(docker | {"ASYNCLOCK_RESTART_GRACE": "0"}) == ""
