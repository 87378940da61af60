"""Which files are mutated, and which tests must notice. None of these tests waits."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
LIBRARY = ROOT / "asynclock"
LUA_FOLDER = LIBRARY / "_redis" / "lua"

_HOLDS = ["tests/leases/test_hold_endings.py"]
_CLAIMS = "tests/leases/test_claim_states.py"
_FIRST_TRIES = "tests/leases/test_short_cut_states.py"
_BLOCKS = "tests/blocks/test_blocks_by_hand.py"
PYTHON = {
    "_redis/epoch/rules.py": ["tests/leases/test_epoch_rules.py"],
    "_core/timing.py": ["tests/leases/test_timing.py"],
    "_redis/epoch/gate.py": ["tests/leases/test_gate.py"],
    "_redis/holder.py": _HOLDS,
    "_core/hold.py": _HOLDS,
    "_core/group.py": ["tests/leases/test_group.py"],
    "_redis/epoch/visit.py": ["tests/leases/test_visit.py"],
    "_redis/epoch/local.py": ["tests/leases/test_visit.py"],
    "_redis/epoch/record.py": ["tests/leases/test_server_time.py"],
    "_redis/claims/waiter.py": [_CLAIMS, "tests/leases/test_waiter_states.py", _FIRST_TRIES],
    "_redis/claims/renewal.py": [_CLAIMS, "tests/leases/test_renewal_states.py"],
    "_redis/claims/release.py": [_CLAIMS, "tests/leases/test_release_states.py", _FIRST_TRIES],
    "_redis/claims/short_cuts.py": [_FIRST_TRIES],
    "_redis/renewer.py": ["tests/leases/test_renewer_rounds.py"],
    "_api/lease_state.py": ["tests/leases/test_lease_state.py"],
    "_api/blocks.py": [_BLOCKS],
    "_api/cancellation.py": ["tests/blocks/test_guard_by_hand.py", _BLOCKS],
}

# Of these files, only the functions whose names begin so are mutated.
IN_PART = {"_redis/epoch/record.py": ("Reading.", "Record.attend", "reading_of")}

# Only here is `<` also changed to `<=`, and so on. The other files compare readings of a clock,
# which are equal only by accident.
WITH_BOUNDARIES = ["_redis/epoch/rules.py", "_core/group.py"]

_LATE = "tests/queue/test_late_requests.py"
_SCRIPTS = ["tests/queue/test_script_edges.py", _LATE]
_SHORT_CUTS = [*_SCRIPTS, "tests/queue/test_fast_paths.py"]
LUA = {
    "record.lua": _SCRIPTS,
    "holders.lua": _SCRIPTS,
    "queue.lua": _SCRIPTS,
    "acquire.lua": _SCRIPTS,
    "extend.lua": _SCRIPTS,
    "release.lua": _SCRIPTS,
    "reclaim.lua": ["tests/queue/test_reclaim_script.py", _LATE],
    "late.lua": ["tests/queue/test_reclaim_script.py"],
    "epoch.lua": ["tests/queue/test_epoch_script.py"],
    "acquire_free.lua": _SHORT_CUTS,
    "acquire_following.lua": _SHORT_CUTS,
    "release_free.lua": _SHORT_CUTS,
    "release_handing_over.lua": _SHORT_CUTS,
}
