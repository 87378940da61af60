"""The command as a person uses it, from a shell with job control."""

import os
import signal
import termios

import pytest

from asynclock import Lock
from tests.cli.support import LOST, Terminal, alive
from tests.support.processes import state
from verify.rig.proxy import Proxy
from verify.rig.servers import until

CTRL_C, CTRL_Z = "\x03", "\x1a"


@pytest.fixture
def terminal(cli):
    return Terminal(cli)


def test_the_command_reads_from_the_terminal(terminal):
    terminal.type("asynclock run job -- sh -c 'echo ask$?; read a </dev/tty; echo got $a'\n")
    terminal.expect("ask0")
    terminal.type("answer\n")
    terminal.expect("got answer")
    assert terminal.status() == 0


def test_the_rest_of_a_pipeline_keeps_the_terminal(cli, terminal):
    terminal.type("asynclock run job -- program child | (read a </dev/tty; echo got $a)\n")
    cli.pid("child")
    terminal.type("answer\n")
    terminal.expect("got answer")


async def test_ctrl_c_arrives_once_and_the_command_may_carry_on(cli, redis, terminal):
    terminal.type("asynclock run job -- program child\n")
    cli.pid("child")
    terminal.type(CTRL_C)
    until(cli.signals)
    (holder,) = (await Lock(redis, "job").inspect()).holders
    os.kill(holder.pid, signal.SIGUSR2)
    assert terminal.status() == 0
    assert cli.signals() == ["SIGINT", "SIGUSR2"]


def test_ctrl_c_ends_a_script_and_frees_the_lock(server, terminal):
    run = 'asynclock run job -- sh -c "echo round$?; exec sleep 600"'
    terminal.type(f"bash -c 'while :; do {run}; done'\n")
    terminal.expect("round0")
    terminal.type(CTRL_C)
    assert terminal.status() == 130
    assert not server.admin.exists("asynclock:job")


def test_ctrl_z_suspends_the_command_and_fg_resumes_it(cli, server, terminal):
    terminal.type("asynclock run job --ttl 60 -- program child\n")
    child = cli.pid("child")
    terminal.type(CTRL_Z)
    terminal.expect("Stopped")
    until(lambda: state(child) == "T")
    terminal.type("fg\n")
    until(lambda: state(child) == "S")
    assert server.admin.exists("asynclock:job")


def test_a_command_suspended_past_its_lease_never_resumes(cli, server, terminal):
    terminal.type("asynclock run job --ttl 2 -- program child\n")
    child = cli.pid("child")
    terminal.type(CTRL_Z)
    terminal.expect("(?s)Stopped.*ready> ")
    until(lambda: not alive(child))
    terminal.type("fg\n")
    assert terminal.status() == LOST


async def test_a_loss_restores_the_terminal(cli, redis, terminal):
    terminal.type("asynclock run job -- sh -c 'stty -echo; exec program polite'\n")
    cli.pid("polite")
    await Lock(redis, "job").revoke()
    assert terminal.status() == LOST
    assert termios.tcgetattr(terminal.fd)[3] & termios.ECHO


async def test_run_says_whom_it_waits_for(redis, terminal):
    async with Lock(redis, "job", ttl=60, label="nightly\x1b[31m"):
        terminal.type("asynclock run job -- true\n")
        terminal.expect(rf"waiting for 'job', held by 'nightly\\x1b\[31m' .*:{os.getpid()}")
    assert terminal.status() == 0


def test_run_says_that_a_young_server_holds_it_back(server, terminal):
    with Proxy(server.port, aged=False) as proxy:
        terminal.type(f"asynclock run job --ttl 600 --url {proxy.url} -- true\n")
        terminal.expect("locks are paused: .*ASYNCLOCK_RESTART_GRACE=0")
        terminal.type(CTRL_C)
        assert terminal.status() == 130


async def test_a_slow_ls_shows_its_progress(proxy, redis, terminal):
    async with Lock(redis, "job", ttl=60):
        proxy.hold_replies()
        terminal.type(f"asynclock ls --url {proxy.url}\n")
        terminal.expect("scanning keys")
        proxy.release()
        terminal.expect("job +exclusive")


async def test_watch_follows_changes_and_rides_out_an_outage(server, redis, terminal):
    terminal.type("asynclock ls --watch\n")
    terminal.expect("no locks are held")
    async with Lock(redis, "new\x1b[31m[red]", ttl=60):
        terminal.expect(r"new\\x1b\[31m\[red\]")
    server.kill()
    terminal.expect("cannot reach Redis")
    server.start()
    terminal.expect("no locks are held")
    terminal.type(CTRL_C)
    assert terminal.status() == 130
