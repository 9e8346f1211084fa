import contextlib

import pytest

from tests.support import kit

NODE = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 10**8}


@contextlib.contextmanager
def _cluster(head_cpus):
    """A real Ray cluster of two nodes, on the loopback address."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # which keeps it to loopback
        patch.setenv("PYTHONPATH", str(kit.ROOT))
        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
        from ray.cluster_utils import Cluster

        head = NODE | {"num_cpus": head_cpus, "include_dashboard": False}
        made = Cluster(initialize_head=True, head_node_args=head)
        made.add_node(**NODE)
        yield made
        made.shutdown()


@pytest.fixture(scope="module")
def cluster():
    with _cluster(head_cpus=1) as made:
        yield {"workers": 2, "address": made.address}


@pytest.fixture
def lone_node(monkeypatch):
    """A cluster in which only one node can take workers."""
    monkeypatch.setenv("RAY_health_check_period_ms", "500")
    with _cluster(head_cpus=0) as made:
        yield made
