from moonlet.cache.hashing import TokenPageKeys, cache_namespace


def test_no_salt_can_imitate_another_tenant():
    pairs = [("", ""), ("a", ""), ("", "a"), ("a", "bc"), ("ab", "c"), ('a", "b', "c"), ("a", 'b", "c'), ("", "\ud800")]
    assert len({cache_namespace(tenant, salt) for tenant, salt in pairs}) == len(pairs)


def test_a_key_depends_on_all_that_comes_before_it_and_on_the_lookahead():
    def keys(tokens, lookahead=0):
        return [TokenPageKeys(tokens, 2, lookahead=lookahead).key(page) for page in range(2)]

    def same(first, second):
        return [a == b for a, b in zip(first, second, strict=True)]

    assert same(keys([1, 2, 3, 4, 5]), keys([0, 2, 3, 4, 5])) == [False, False]
    assert same(keys([1, 2, 3, 4, 5]), keys([1, 2, 3, 4, 0])) == [True, True]
    assert same(keys([1, 2, 3, 4, 5], 1), keys([1, 2, 3, 4, 0], 1)) == [True, False]


def test_copied_keys_stop_where_the_shared_tokens_do():
    first = TokenPageKeys([1, 2, 3, 4, 5], 2, lookahead=1)
    first.key(1)
    second = TokenPageKeys([1, 2, 3, 4, 6], 2, lookahead=1)
    second.copy_from(first, num_shared_tokens=4)
    assert second.key(0) == first.key(0) and second.key(1) != first.key(1)
