import itertools
import random

from tracedispatch._util.min_cut import minimum_cut


def test_it_is_the_lightest_of_all_cuts():
    rng = random.Random(0)
    for _ in range(100):
        edges = {n: rng.sample(range(n), rng.randint(0, 2)) for n in range(2, 8) if rng.random() < 0.8}
        weights, starts = rng.choices(range(5), k=8), rng.sample(range(8), 3)

        def blocks(cut, vertices, edges=edges):
            return all(n in cut or (n in edges and blocks(cut, edges[n])) for n in vertices)

        subsets = (each for size in range(9) for each in itertools.combinations(range(8), size))
        least = min(sum(weights[n] for n in cut) for cut in subsets if blocks(cut, starts))
        found = minimum_cut(starts, edges, weights.__getitem__)
        assert blocks(found, starts) and sum(weights[n] for n in found) == least


def test_of_equal_cuts_it_is_the_nearest():
    assert minimum_cut("c", {"c": "b", "b": "a"}, lambda vertex: 1) == ["c"]
