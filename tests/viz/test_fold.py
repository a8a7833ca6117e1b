import random

from fxpasses.viz.fold import Folding, Repeat


def spell(keys, tree):
    return "".join(keys[i] if isinstance(i, int) else f"{i.count}({spell(keys, i.body)})" for i in tree)


def unfold(keys, tree):
    return "".join(unfold(keys, i.body) * i.count if isinstance(i, Repeat) else keys[i] for i in tree)


def test_layers_fold_and_so_do_the_experts_inside_them():
    keys = "i" + ("ar" + "xy" * 8 + "n") * 32 + "o"
    assert spell(keys, Folding(keys).tree) == "i32(ar8(xy)n)o"


def test_a_long_repeat_wins_over_a_short_one_at_the_same_place():
    keys = "mmmab" * 4
    assert spell(keys, Folding(keys).tree) == "4(3(m)ab)"


def test_folding_loses_nothing():
    generator = random.Random(0)
    for _ in range(500):
        keys = "".join(generator.choices("abc", k=generator.randrange(40)))
        folding = Folding(keys)
        assert unfold(keys, folding.tree) == keys
        assert "".join(keys[place.drawn] for place in folding.places) == keys
