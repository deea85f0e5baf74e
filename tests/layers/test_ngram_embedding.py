import numpy as np

from moonlet.layers.ngram_embedding import NgramHash

# These are the published model's.
MULTIPLIERS = [23703573157769, 20109073645365, 8052911324071]
SIZES = [20_000_000 + n for n in (3, 23, 33, 47, 59, 63, 69, 77, 81, 93, 107, 147, 153, 159, 161, 171)]
BOUNDARY = 248044


def test_the_largest_ids_hash_as_they_do_in_unbounded_integers_and_a_boundary_hides_what_came_before_it():
    offsets = [sum(SIZES[:head]) for head in range(16)]

    def rows(own, before, earliest):
        pair = own * MULTIPLIERS[0] ^ before * MULTIPLIERS[1]
        hashes = [pair] * 8 + [pair ^ earliest * MULTIPLIERS[2]] * 8
        return [offset + value % size for offset, value, size in zip(offsets, hashes, SIZES, strict=True)]

    ids = np.array([[248319, 248318, 248317], [7, BOUNDARY, 9], [BOUNDARY, 8, 9]])
    got = NgramHash(np.array(MULTIPLIERS), np.array(SIZES), np.array(offsets), BOUNDARY).rows(ids)
    assert got.tolist() == [rows(248319, 248318, 248317), rows(7, BOUNDARY, BOUNDARY), rows(BOUNDARY, 8, 9)]
