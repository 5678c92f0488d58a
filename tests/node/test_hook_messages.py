"""The hook cannot import msgspec, so its messages are declared twice."""

from typing import get_args, get_type_hints, is_typeddict

import msgspec
import pytest

from ftrun.node.processes import channel
from ftrun.worker.hook import messages

NAMES = [name for name, kind in vars(messages).items() if is_typeddict(kind)]


@pytest.mark.parametrize("name", NAMES)
def test_both_ends_have_the_same_fields(name):
    hooks, agents = get_type_hints(getattr(messages, name)), getattr(channel, name)
    assert get_args(hooks.pop("type", None)) == tuple(filter(None, [agents.__struct_config__.tag]))
    assert hooks.keys() == {field.name for field in msgspec.structs.fields(agents)} - {"answer_fd"}


def test_every_message_that_the_agent_takes_is_declared_for_the_hook():
    assert {kind.__name__ for kind in get_args(channel.Message)} <= set(NAMES)
