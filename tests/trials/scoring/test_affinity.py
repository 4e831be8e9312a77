import itertools
import random

from raynas import NSGA2, Search
from searchspaces import macro
from trials import Subnet
from trials.scoring.affinity import CacheAffinity


def routes_of(candidates):
    routes = CacheAffinity()
    for candidate in candidates:
        routes.add(candidate)
    return routes


def prefixes(archs):
    return {arch[:length] for arch in archs for length in range(1, 9)}


def test_one_worker_never_comes_back_to_a_prefix_that_it_left():
    networks, rng = macro(), random.Random(0)
    candidates = [networks.sample(rng) for _ in range(100)]
    routes = routes_of(candidates)
    order = [routes.take(0).arch for _ in candidates]
    assert sorted(order) == sorted(candidate.arch for candidate in candidates)
    for length in range(1, 9):
        runs = [prefix for prefix, _ in itertools.groupby(arch[:length] for arch in order)]
        assert len(runs) == len(set(runs))


def test_workers_keep_to_their_own_branches_from_one_generation_to_the_next():
    networks, rng, routes = macro(), random.Random(0), CacheAffinity()
    routed, in_turn = [[], [], []], [[], [], []]
    for _ in range(6):
        for place in range(30):
            routes.add(candidate := networks.sample(rng))
            in_turn[place % 3].append(candidate.arch)
        for place in range(30):
            routed[place % 3].append(routes.take(place % 3).arch)
    least = len(prefixes(itertools.chain(*routed)))
    twice, unrouted = (sum(len(prefixes(a)) for a in each) - least for each in (routed, in_turn))
    assert twice < unrouted / 3


def test_a_search_reorders_only_within_a_generation_and_after_first(convnet, data, weights):
    def archs(is_routed):
        trial = Subnet(data, weights=weights, calibrate=100)
        trial.caches_activations = is_routed
        first = ["depth=2,w0=8,w1=8", "depth=3,w0=16,w1=4,w2=32", "depth=2,w0=8,w1=4"]
        search = Search(
            convnet(), trial, strategy=NSGA2(16), maximize="accuracy", first=first, samples=20
        )
        return [row["arch"] for row in search.run(f"run{is_routed}", inline=True).rows]

    routed, plain = archs(True), archs(False)
    assert routed[:3] == plain[:3]
    assert routed[:16] != plain[:16]
    assert set(routed[:16]) == set(plain[:16])
    assert len(set(routed)) == 20
