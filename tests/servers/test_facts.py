"""INFO is untrusted text: what is missing or unreadable is unknown, never zero."""

import pytest

from asynclock._redis.transport.facts import MOST_REPLICAS, Facts

NUMBERS = ("uptime_in_seconds", "connected_slaves", "tcp_port", "sync_full", "maxmemory")


def facts(**fields):
    return Facts.of("".join(f"{name}:{value}\r\n" for name, value in fields.items()).encode())


@pytest.mark.parametrize("value", ["", "n/a", "1.5", "9" * 5000], ids=lambda value: value[:5])
def test_a_number_that_cannot_be_read_is_unknown(value):
    assert facts(**dict.fromkeys(NUMBERS, value)) == facts() == Facts()


def test_an_absurd_count_of_replicas_is_cut_short():
    assert len(facts(connected_slaves=10**12).replicas) == MOST_REPLICAS


@pytest.mark.parametrize(
    ("seconds", "microseconds", "least"), [(5, None, 4), (5, 7_250_000, 4.25), (0, 900_000, 0)]
)
def test_uptime_is_the_least_that_it_can_be(seconds, microseconds, least):
    assert facts(uptime_in_seconds=seconds, server_time_usec=microseconds).uptime == least


def test_no_replicas_is_not_the_same_as_no_word_of_them():
    assert facts(connected_slaves=0).replicas == ()
    assert facts(role="master").replicas is None


def test_replicas_count_once_each_whether_listed_unlisted_or_at_one_address():
    line = "ip=10.0.0.1,port=6379,state=online"
    assert len(set(facts(connected_slaves=4, slave0=line, slave1=line).replicas)) == 4
    assert facts(slave0=line).replicas == ("10.0.0.1:6379",)


def test_a_replica_that_lags_or_is_still_copying_is_not_prompt():
    found = facts(
        slave0="state=online,lag=1", slave1="state=online,lag=2", slave2="state=send_bulk"
    )
    assert (len(found.replicas), found.prompt_replicas) == (3, 1)


def test_a_fork_is_known_absent_or_unknown():
    assert facts(master_replid2="a0").forked_from == "a0"
    assert facts(master_replid2="0" * 40).forked_from == ""
    assert facts().forked_from is None


@pytest.mark.parametrize(("backlog_from", "proved"), [(1, True), (500, False), (None, False)])
def test_only_a_backlog_from_before_the_fork_proves_a_promotion(backlog_from, proved):
    found = facts(repl_backlog_first_byte_offset=backlog_from, second_repl_offset=500)
    assert found.has_replicated is proved


def test_only_a_limit_of_zero_overrules_the_policy():
    assert facts(maxmemory=0, maxmemory_policy="allkeys-lru").eviction == "noeviction"
    assert facts(maxmemory_policy="allkeys-lru").eviction == "allkeys-lru"
    assert facts(maxmemory=100).eviction is None


def test_a_real_server_gives_every_field(server):
    replica = server.add_replica()
    found = facts(**server.admin.info() | {"slave0": f"ip={replica.host},port={replica.port}"})
    assert (found.role, found.port, found.full_syncs) == ("master", server.port, 1)
    assert found.replicas == (f"{replica.host}:{replica.port}",)
    assert None not in (found.run_id, found.uptime, found.history, found.partial_syncs)
