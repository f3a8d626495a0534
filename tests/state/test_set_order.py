import pickle
import random

from colabguard.state import set_order


def test_a_set_with_any_past_gets_its_order_back_and_still_works():
    rng, reordered = random.Random(0), 0
    for _ in range(300):
        pool = [rng.choice([n, -n, f"w{n}", (n, "x")]) for n in range(3, rng.choice([8, 30, 400]))]
        first = set(pool)
        for item in rng.sample(pool, rng.randrange(len(pool))):
            first.discard(item)
        twin = pickle.loads(pickle.dumps(first))
        reordered += list(twin) != list(first)
        set_order.restore((twin, layout) for _, layout in set_order.layouts([first]))
        assert list(twin) == list(first) and all((item in twin) == (item in first) for item in pool)
        for each in (first, twin):
            each.update(pool)
        assert twin == first
    assert reordered > 50


def test_a_set_of_other_hashes_is_left_as_it_is():
    items = {"a", "b", "c"}
    set_order.restore((items, layout) for _, layout in set_order.layouts([{"a", "b", "d"}, {"a", "b"}]))
    assert items == {"a", "b", "c"} and "c" in items
