from collections import UserDict, namedtuple

import torch

from autofit.nested import map_arguments, map_nested, plain_tensors, tensors_in

Pair = namedtuple("Pair", "first second")


class Encoding(UserDict):
    """As a tokenizer's batch is, which pytree takes for a leaf."""


def test_tensors_come_in_order_from_any_container():
    one, two, three = (torch.tensor(number) for number in (1, 2, 3))
    batch = {"b": [one, "text"], "a": Pair(Encoding(ids=two, size=one.shape), three)}
    assert [int(tensor) for tensor in tensors_in(batch)] == [1, 2, 3]


def test_a_tensor_with_no_storage_is_not_plain():
    assert list(plain_tensors([torch.eye(2).to_sparse()])) == []


def test_a_changed_batch_keeps_its_classes_and_leaves_the_original():
    batch = Pair(Encoding(ids=torch.tensor(1), name="text"), [torch.tensor(2)])
    changed = map_nested(torch.Tensor, int, batch)
    assert (type(changed), type(changed.first)) == (Pair, Encoding)
    assert changed == ({"ids": 1, "name": "text"}, [2])
    assert isinstance(batch.first["ids"], torch.Tensor)


def test_both_walkers_agree_on_an_operators_arguments():
    arguments = ((torch.tensor(1), [torch.tensor(2), None]), {"out": torch.tensor(3), "dim": -1})
    expected = ((1, [2, None]), {"out": 3, "dim": -1})
    assert map_arguments(torch.Tensor, int, arguments) == map_nested(torch.Tensor, int, arguments) == expected
