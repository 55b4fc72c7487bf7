from tracedispatch._util.lru import LRU


def test_the_value_used_longest_ago_goes():
    cache = LRU(2)
    cache.put("a", 1)
    cache.put("b", 2)
    assert cache.get("a") == 1
    cache.put("c", 3)
    assert (cache.get("b"), cache.values()) == (None, [1, 3])


def test_a_value_is_made_once_unless_it_has_no_key():
    cache, made = LRU(2), iter(range(9))
    assert [cache.get_or_make(key, made.__next__) for key in ("a", "a", None, None, "a")] == [0, 0, 1, 2, 0]
