# Imported here and not in each module, they are started once and end with this folder.
from tests.contract.conftest import shared_cluster, shared_sentinels  # noqa: F401
