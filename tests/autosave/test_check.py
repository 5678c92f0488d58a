"""The digests by which a resume is checked."""

import copy

import pytest
import torch

from ftrun.worker.checkpointer.digests import checksums
from ftrun.worker.frameworks.check import digests_of


def trained():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 1))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 3)).sum().backward()
    optimizer.step()
    return model, optimizer


def flip_a_bit(tensor):
    tensor.detach().view(-1).view(torch.uint8)[-4] ^= 1


DAMAGE = {
    "the weights": lambda model, _: flip_a_bit(model[0].bias),
    "the optimizer's state": lambda model, optimizer: flip_a_bit(optimizer.state[model[1].weight]["exp_avg_sq"]),
    "the learning rates": lambda _, optimizer: optimizer.param_groups[0].update(lr=0.0010001),
}


@pytest.mark.parametrize("part", DAMAGE)
def test_the_least_change_shows_in_its_own_part_alone(part):
    model, optimizer = trained()
    saved = digests_of(model, [optimizer])
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert digests_of(model, [optimizer]) == saved
    DAMAGE[part](model, optimizer)
    assert [name for name, digest in digests_of(model, [optimizer]).items() if digest != saved[name]] == [part]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.uint8, torch.bool])
def test_a_checksum_does_not_depend_on_where_a_tensor_lies(dtype):
    view = (torch.rand(40, 3) * 9).to(dtype)[1:, 1:].T
    shifted = torch.cat([view.new_zeros(1), view.reshape(-1)])[1:]
    assert len(set(checksums([view, view.contiguous(), shifted]))) == 1
