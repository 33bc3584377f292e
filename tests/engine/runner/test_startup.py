import logging
import re

import pytest
import torch

from moeserve.cli.flags import parse_settings
from moeserve.engine.runner.roofline import Roofline, WeighingSelector
from moeserve.engine.runner.state import SlotState
from moeserve.engine.runner.transfer import upload
from moeserve.engine.startup import build, hardware, sizing, step_costs, warmup
from moeserve.engine.startup.build import build_runner
from moeserve.errors import StartupError
from moeserve.loader.model_loader import load_model
from moeserve.parallel.mesh import Meshes
from moeserve.scheduler.plan import Capacity, StepPlan
from moeserve_kernels.core.target import Target
from moeserve_kernels.ops.gemm.cpu import CpuLinear
from tests.support.checkpoints import write_checkpoint
from tests.support.exposing import DEEPSEEK_V3, FP8, QWEN3, write_config
from tests.support.offline import Offline
from tests.support.ranks import layout, run_ranks
from tests.support.runners import SMALL, greedy, random_prompt, runner_for

PAGE_BYTES = 2 * 2 * 2 * 16 * 64 * 4  # layers, keys and values, heads, tokens, channels, float32


def settings_for(folder, flags):
    return parse_settings([str(folder), "--dtype=float32", *flags.split()], environ={})


def capacity_with(checkpoint, flags):
    return build_runner(settings_for(checkpoint.folder, flags), checkpoint.folder, Meshes()).capacity


def test_the_cache_stays_within_the_bytes_given(checkpoint):
    capacity = capacity_with(checkpoint, f"--kv-cache-memory-bytes {200 * PAGE_BYTES + 5}")
    assert (capacity.num_pages, capacity.max_model_len) == (199, 2048)  # and the null page


@pytest.mark.parametrize("flags", ["", "--max-model-len -1"])
def test_a_context_that_was_not_chosen_shrinks_to_the_pool(checkpoint, flags):
    assert capacity_with(checkpoint, f"--num-gpu-blocks-override 10 {flags}").max_model_len == 160


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            "--num-gpu-blocks-override 10 --max-model-len 161",
            "holds 160 tokens: raise --num-gpu-blocks-override",
        ),
        ("--kv-cache-memory-bytes 1000", "No memory is left for the cache: raise --kv-cache-memory-bytes"),
        ("--kv-cache-memory-bytes 1000000000000000000 --block-size 4096", "ran out of memory"),
        ("--block-size 1000000", "at most 4096"),
        ("--moe-backend nonesuch", "no experts kernel named 'nonesuch'"),
        ('--speculative-config {"method":"mtp"}', "no draft head"),
        ('--speculative-config {"method":"eagle3"}', "'eagle3' is not supported"),
        ('--speculative-config {"synthetic_acceptance_length":2.5}', "from 1 to 2"),
        ('--speculative-config {"method":"dspark","synthetic_acceptance_rates":[1]}', "must be 5 rates"),
        ('--speculative-config {"model":"tiny"}', "separate draft model"),
        ('--speculative-config {"method":"ngram","prompt_lookup_min":3,"prompt_lookup_max":2}', "in order"),
    ],
)
def test_a_setting_that_cannot_work_is_named(checkpoint, flags, message):
    with pytest.raises(StartupError, match=message):
        capacity_with(checkpoint, flags)


def test_lookup_may_be_named_as_the_model(checkpoint):
    capacity = capacity_with(checkpoint, '--speculative-config {"model":"ngram","num_speculative_tokens":2}')
    assert (capacity.max_drafts, capacity.rows_look_ahead) == (2, False)


def test_the_tables_of_a_long_context_are_paid_for_from_the_budget(tmp_path):
    limits, costs, budget = Capacity(64, 0, 1024, 2**20, 8192), sizing.Costs(page=2**20, slot=0), 2**32
    pages, _ = sizing.divide(settings_for(tmp_path, ""), limits, costs, budget, pays_for_tables=True)
    state = SlotState(Capacity(64, pages, 1024, pages * 64, 8192), [], 1, torch.device("meta"))
    assert 0.99 * budget < (pages + 1) * costs.page + state.knobs.untyped_storage().nbytes() <= budget


def test_kernels_are_listed_and_a_failed_self_check_is_a_warning(checkpoint, caplog, monkeypatch):
    monkeypatch.setattr(CpuLinear, "__call__", lambda self, rows: 1 / 0)
    with caplog.at_level(logging.INFO, "moeserve"):
        runner_for(checkpoint.folder)
    assert any("experts" in line and "needs a GPU" in line for line in caplog.text.splitlines())
    warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert warnings and all(
        "cpu kernel for linear" in text and "ZeroDivisionError" in text for text in warnings
    )


def test_each_slow_phase_is_announced_before_it_starts(checkpoint, caplog, monkeypatch):
    last_lines = []

    def noting(work):
        return lambda *args, **options: last_lines.append(caplog.messages[-1:]) or work(*args, **options)

    monkeypatch.setattr(build, "load_model", noting(load_model))
    monkeypatch.setattr(step_costs, "time_steps", noting(lambda runner: ()))
    with caplog.at_level(logging.INFO, "moeserve"):
        runner_for(checkpoint.folder, drafts='{"method": "ngram"}', timed=True)
    loading, timing = map(str, last_lines)
    assert "self-checking" in loading and "Timing" in timing


def test_deterministic_mode_says_where_it_cannot_keep_its_promise(checkpoint, caplog):
    runner_for(checkpoint.folder, "--deterministic")
    assert "may still vary with the batch" in caplog.text


def test_a_missing_compiler_is_one_sentence(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr("sysconfig.get_path", lambda *_: str(tmp_path))
    with pytest.raises(StartupError, match="needs a C compiler and Python's headers"):
        hardware.check_toolchain()


@pytest.mark.parametrize("flags", ["", "--max-num-seqs 1", "--max-model-len 2", "--max-num-batched-tokens 3"])
def test_dry_runs_fit_any_limits_and_leave_no_trace(checkpoint, flags):
    runner = runner_for(checkpoint.folder, f"--dtype float32 {flags}")
    capacity, prompt = runner.capacity, random_prompt(1)
    for tokens in (1, capacity.max_step_tokens):
        plan = warmup.mixed_step(capacity, tokens)
        assert plan.num_tokens == tokens or len(plan.admissions) == capacity.num_slots
        warmup.dry_run(runner, plan)
    warmup.dry_run(runner, warmup.decode_step(capacity.num_slots, 0, warmup.COSTLIEST))
    assert Offline(runner).generate([prompt], greedy(1))[0].token_ids == checkpoint.greedy(prompt, 1)


def test_everything_that_kernels_get_is_aligned():
    state = SlotState(Capacity(3, 1, 4, 10, 8), [], 1, torch.device("cpu"))
    sent = upload(torch.device("cpu"), *(torch.arange(size).int().numpy() for size in (1, 2, 5, 3)))
    tensors = [*state.tables, state.knobs, state.decode_slots, state.accepted, *sent]
    assert [tensor.storage_offset() % 4 for tensor in tensors] == [0] * len(tensors)


@pytest.mark.parametrize("capability", [0, 89, 90])
def test_the_roofline_counts_the_bytes_of_a_real_step(tmp_path, capability):
    """At 1,024 tokens of context Qwen3-30B-A3B in FP8 reads 3.47 GB for one sequence, and 30.1 GB for 32."""
    write_config(tmp_path, QWEN3 | {"num_hidden_layers": 48}, FP8 | {"modules_to_not_convert": ["lm_head"]})
    selector = WeighingSelector(Target(torch.device("meta"), capability=capability, num_sms=132))
    loaded = load_model(settings_for(tmp_path, "--load-format dummy").model, selector)
    roofline = Roofline(selector, loaded.pools, loaded.page_size, sharing_groups=1, bandwidth=1e9)
    for count, gigabytes in (1, 3.47), (32, 30.1):
        plan = StepPlan(decode_slots=[1] * count, decode_lengths=[1024] * count)
        assert roofline.seconds(plan) == pytest.approx(gigabytes, rel=0.01)


def test_the_roofline_charges_sparse_attention_for_its_index_keys_and_its_top_k(tmp_path):
    write_config(tmp_path, DEEPSEEK_V3 | {"model_type": "deepseek_v32"}, FP8)
    selector = WeighingSelector(Target(torch.device("meta")))
    loaded = load_model(settings_for(tmp_path, "--load-format dummy").model, selector)
    roofline = Roofline(selector, loaded.pools, loaded.page_size, sharing_groups=1, bandwidth=1)
    at = {n: roofline.seconds(StepPlan(decode_slots=[1], decode_lengths=[n])) for n in (1048, 2048, 102048)}
    layers = loaded.config.num_hidden_layers
    assert at[2048] - at[1048] == pytest.approx(1000 * layers * 2 * (576 + 128))
    assert at[102048] - at[2048] == pytest.approx(100_000 * layers * 2 * 128)


def start_rank(meshes, rank, folder, flags):
    try:
        build_runner(settings_for(folder, f"{SMALL} {flags if rank else ''}"), folder, meshes)
    except StartupError as error:
        return str(error)


@pytest.mark.parametrize("flags", ["--dtype bfloat16", "--activation-quantization none"])
def test_ranks_that_would_misread_each_others_rows_do_not_start(flags, tmp_path):
    """One rank's flags stand in for a node with another CPU or card, which decide the same things."""
    write_checkpoint(tmp_path, "qwen3_moe", "fp8")
    errors = run_ranks(layout(dp=2, ep=True), start_rank, tmp_path, flags)
    assert [re.findall(r"Rank (\d) sends", error or "") for error in errors] == [["1"], ["0"]]
