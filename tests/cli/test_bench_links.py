import subprocess
import sys

import pytest
import torch

from moeserve.cli import bench_links
from moeserve.errors import StartupError


def stand_in_ranks(monkeypatch, program):
    """Ranks run `program`, with the arguments that the real ones would get."""
    started, popen = [], subprocess.Popen

    def start(command):
        started.append(popen([sys.executable, "-c", program, *command[-3:]]))
        return started[-1]

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(subprocess, "Popen", start)
    return started


def test_each_gpu_gets_a_rank(monkeypatch, capfd):
    stand_in_ranks(monkeypatch, "import os, sys; os.write(1, f'{sys.argv[3]}/{sys.argv[1]} '.encode())")
    assert bench_links.main([]) == 0
    assert sorted(capfd.readouterr().out.split()) == ["0/3", "1/3", "2/3"]


def test_a_failed_rank_is_named_and_ends_the_others(monkeypatch):
    started = stand_in_ranks(
        monkeypatch, "import sys, time; sys.exit(7) if sys.argv[3] == '1' else time.sleep(60)"
    )
    with pytest.raises(StartupError, match="Rank 1 ended with status 7"):
        bench_links.main([])
    assert [process.returncode for process in started] == [-9, 7, -9]


@pytest.mark.gpu
def test_two_ranks_match_nccls_results(capfd):
    assert bench_links.main(["--ranks", "2"]) == 0
    assert "Every result that was compared matched" in capfd.readouterr().out
