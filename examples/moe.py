"""Mixture-of-experts dispatch and combine, with one expert on each rank.

weft run -n 4 python examples/moe.py
"""

import numpy as np
from numpy.typing import NDArray

import weft

WIDTH = 16


def expert(index: int, tokens: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.tanh(tokens @ np.random.default_rng(index).standard_normal((WIDTH, WIDTH)))


with weft.Group() as group:
    random = np.random.default_rng(100 + group.rank)
    tokens = random.standard_normal((10 + 3 * group.rank, WIDTH))
    choices = random.integers(group.size, size=len(tokens))  # a router's, in a real model

    # Row i of the matrix says how many elements rank i has for each expert.
    matrix = np.empty((group.size, group.size), np.int64)
    group.all_gather(np.bincount(choices, minlength=group.size) * WIDTH, matrix)

    # Dispatch: sort the tokens by expert and send them off.
    order = np.argsort(choices, kind="stable")
    arrived = np.empty((matrix[:, group.rank].sum() // WIDTH, WIDTH))
    group.all_to_all_vc(tokens[order], arrived, matrix)

    # Combine: the transposed matrix sends every result back where its token came from.
    returned, output = np.empty_like(tokens), np.empty_like(tokens)
    group.all_to_all_vc(expert(group.rank, arrived), returned, matrix.T)
    output[order] = returned

    expected = [expert(choice, token) for choice, token in zip(choices, tokens, strict=True)]
    np.testing.assert_allclose(output, expected)
    print(f"rank {group.rank}: {len(tokens)} tokens came back right; its expert saw {len(arrived)}")
