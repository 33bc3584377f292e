from types import SimpleNamespace

import pytest

from moeserve.cli.flags import parse_settings
from moeserve.engine.startup import preflight
from moeserve.errors import StartupError
from tests.support.exposing import DEEPSEEK_V3, FP8, QWEN3, write_config


def check(folder, config, flags):
    write_config(folder, config, FP8)
    preflight.check(SimpleNamespace(settings=parse_settings([str(folder), *flags.split()])))


def test_a_good_layout_passes_without_weights(tmp_path):
    check(tmp_path, DEEPSEEK_V3, "-dp 2 -tp 2 -ep --speculative-config.method mtp")
    check(tmp_path, QWEN3, "-tp 4")


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("-tp 3", "cannot split over 3 ranks"),
        ("-tp 4 --no-enable-expert-parallel", "or 4 with --enable-expert-parallel"),
        ("-dp 1000 -ep", "cannot be spread over 1000 ranks"),
        ("-ep --expert-placement absent.json", "Cannot read absent.json"),
        ("--speculative-config.method mtp", "no draft head"),
    ],
)
def test_what_the_ranks_would_refuse_is_refused_first(flags, complaint, tmp_path):
    with pytest.raises(StartupError, match=complaint):
        check(tmp_path, QWEN3, flags)
