from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from moeserve.engine.startup import memory
from moeserve.engine.startup.memory import GIB, Memory


@pytest.mark.parametrize("integrated", [True, False])
def test_the_page_cache_is_not_counted_as_used(monkeypatch, integrated):
    """40 GiB of weights are loaded from files, which leave 70 GiB in the host's page cache."""
    held = SimpleNamespace(weights=0, page_cache=0)
    cuda = {
        "synchronize": lambda device: None,
        "empty_cache": lambda: None,
        "memory_reserved": lambda device: held.weights,
        "mem_get_info": lambda device: (120 * GIB - held.weights - held.page_cache * integrated, 128 * GIB),
        "get_device_properties": lambda device: SimpleNamespace(is_integrated=integrated),
    }
    monkeypatch.setattr(memory, "host_available", lambda: 120 * GIB - held.weights if integrated else GIB)
    with patch.multiple(torch.cuda, **cuda):
        rank = Memory(torch.device("cuda"), 0.75, 1)
        held.weights, held.page_cache = 40 * GIB, 70 * GIB
        assert rank.spare() == (96 - 40) * GIB
