import pytest

from training.trainer.audit.verdict import judge

# By worker: its node, and a letter for the bits of each time that it computed the micro-batches.
CASES = {
    "one of three": ({"n1": ["aaa"], "n2": ["bbbb"], "n3": ["aaaa"]}, (1,)),
    "wrong once, of two": ({"n1": ["baaa"], "n2": ["aaaa"]}, (0,)),
    "one GPU of two nodes": ({"n1": ["aaa", "aaaa"], "n2": ["aaa", "bbbb"]}, (3,)),
    "a whole node of three": ({"n1": ["aaa", "aaa"], "n2": ["bbb", "bbb"], "n3": ["aaa", "aaa"]}, (2, 3)),
    "a whole node that is unsteady": ({"n1": ["abc", "def"], "n2": ["ggg", "ggg"]}, (0, 1)),
    "one GPU of a single node": ({"n1": ["aaa", "abc", "aaa"]}, (1,)),
    "two steady workers": ({"n1": ["aaaa"], "n2": ["bbbb"]}, "nobody"),
    "two whole nodes": ({"n1": ["aaa", "aaa"], "n2": ["bbb", "bbb"]}, "nobody"),
    "a single worker": ({"n1": ["abab"]}, "nobody"),
    "unsteady everywhere": ({"n1": ["abc"], "n2": ["def"], "n3": ["ghi"]}, "the code"),
    "unsteady now and then": ({"n1": ["aab"], "n2": ["aaa"], "n3": ["aca"]}, "the code"),
    "unsteady on a single node": ({"n1": ["abc", "def"]}, "the code"),
}


@pytest.mark.parametrize("case", CASES)
def test_who_is_blamed(case):
    by_node, expected = CASES[case]
    workers = list(enumerate((node, bits) for node, all_bits in by_node.items() for bits in all_bits))
    verdict = judge({n: list(bits) for n, (_, bits) in workers}, {n: (node,) for n, (node, _) in workers})
    assert (verdict.blamed or ("the code" if verdict.blames_code else "nobody")) == expected


def test_ranks_that_share_a_micro_batch_across_nodes_cannot_be_told_apart():
    verdict = judge({0: ["a"], 2: ["b"], 4: ["a"]}, {0: ("n1", "n2"), 2: ("n3", "n4"), 4: ("n5", "n6")})
    assert not (verdict.blamed or verdict.blames_code) and "rank 2 on n3 and n4" in verdict.finding
