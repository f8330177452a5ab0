"""How a gang could be spread over nodes."""

from hypothesis import given
from hypothesis import strategies as st

from prefect_gpusafe.controller.resources import Host, ResourceRequest, shapes, why_not


@given(st.lists(st.integers(0, 8), min_size=1, max_size=4), st.integers(1, 12), st.sampled_from([0.1, 0.5, 1, 2]))
def test_a_shape_has_equal_shares_that_fit_and_the_fewest_nodes_come_first(counts, workers, gpus):
    hosts = [Host(str(index), f"10.0.0.{index}", {"GPU": count}) for index, count in enumerate(counts)]
    need, each = ResourceRequest(workers, gpus=gpus), max(1, gpus)
    found = [shape.ranks_per_node for shape in shapes(need, hosts, {})]
    possible = [
        n for n in range(1, workers + 1) if workers % n == 0 and sum(c >= n * each for c in counts) * n >= workers
    ]
    assert found == possible[::-1]
    assert found or str(need) in why_not(need, hosts)
