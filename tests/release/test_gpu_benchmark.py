"""`python -m benchmarks.gpu` on a CPU, and what it shares with the comparison against TRL."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import flops, random_models
from benchmarks.gpu import gradient, runner
from benchmarks.gpu.__main__ import CHECKS
from benchmarks.gpu.networks import make_network
from benchmarks.gpu.report import CheckError, Report
from benchmarks.gpu.runner import Check, run_checks
from forkgym.engine.last_layer import LastFeedForward
from forkgym.engine.learner import PackedLearner
from tests.support import kit

pytestmark = pytest.mark.long

FAULTY_CHECK = """
import os, time
from benchmarks.gpu.report import skip

def run(device, report):
    with report.case(number=1) as row:
        row["figure"] = 7
    with report.case(number=2):
        {fault}
    with report.case(number=3):
        pass
"""


def test_every_check_passes_at_tiny_sizes(tmp_path):
    options = ["--device", "cpu", "--json", tmp_path / "out.json", "--minutes", "60"]
    options += ["--checks", *(check.name for check in CHECKS if check.shares_the_limit)]
    command = [sys.executable, "-m", "benchmarks.gpu", *options]
    ended = subprocess.run(command, cwd=kit.ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    results = json.loads((tmp_path / "out.json").read_text())
    assert len(results) == 7
    assert {check["status"] for check in results.values()} == {"passed"}

    theirs, ours = results["step"]["rows"]
    assert ours["sampled_tokens"] == theirs["sampled_tokens"] == 10 * ours["turns"]
    assert ours["distinct_tokens"] < ours["tokens"] == theirs["tokens"]
    assert f"aim {ours['aim_is']}: a whole step ahead of TRL's" in ended.stdout


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_check_of_several_cards_passes_on_two_cpu_ranks(tmp_path):
    checks = [check for check in CHECKS if check.name == "ranks"]
    run_checks(checks, "cpu", tmp_path / "out.json", seconds=0)
    result = json.loads((tmp_path / "out.json").read_text())["ranks"]
    assert result["status"] == "passed", result
    assert sum("weights_error" in row for row in result["rows"]) == 5


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_check_of_the_launcher_passes_on_cards_that_are_only_listed(tmp_path):
    checks = [check for check in CHECKS if check.name == "launch"]
    run_checks(checks, "cpu", tmp_path / "out.json", seconds=0)
    result = json.loads((tmp_path / "out.json").read_text())["launch"]
    assert [row["status"] for row in result["rows"]] == ["passed", "passed"], result


@pytest.mark.parametrize(
    ("fault", "statuses", "complaint"),
    [
        ("raise ValueError('wrong')", ["passed", "failed", "passed"], "ValueError: wrong"),
        ("os._exit(3)", ["passed", "unfinished"], "ended with code 3"),
        ("time.sleep(3600)", ["passed", "unfinished"], "ran out of time"),
    ],
)
def test_a_fault_costs_no_earlier_row_and_no_later_check(
    tmp_path, monkeypatch, fault, statuses, complaint
):
    Path("faulty.py").write_text(FAULTY_CHECK.format(fault=fault))
    Path("sound.py").write_text(FAULTY_CHECK.format(fault="pass"))
    monkeypatch.syspath_prepend(tmp_path)
    checks = [Check("faulty", seconds=5), Check("sound", seconds=95)]
    run_checks(checks, "cpu", tmp_path / "out.json", seconds=100)

    results = json.loads(Path("out.json").read_text())
    faulty = results["faulty"]
    assert (faulty["status"], results["sound"]["status"]) == ("failed", "passed")
    assert [row["status"] for row in faulty["rows"]] == statuses
    assert faulty["rows"][0]["figure"] == 7
    assert complaint in json.dumps(faulty)


def test_what_the_machine_cannot_run_is_skipped_with_a_reason(tmp_path, monkeypatch, capsys):
    Path("partly.py").write_text(FAULTY_CHECK.format(fault="skip('No second model.')"))
    Path("served.py").write_text(FAULTY_CHECK + "def run(device, report): skip('No vLLM.')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(runner, "count_cards", lambda: 1)
    paired = Check("paired", seconds=500, cards=2)
    run_checks([paired], "cuda", Path("cards.json"), seconds=100)
    checks = [Check("served", seconds=500, is_extra=True), Check("partly", seconds=10)]
    run_checks(checks, "cpu", tmp_path / "out.json", seconds=100)

    assert "partly: 100 s at most" in capsys.readouterr().out
    for file, name, status, reason in [
        ("cards.json", "paired", "skipped", "it needs 2, and torch sees 1"),
        ("out.json", "served", "skipped", "No vLLM."),
        ("out.json", "partly", "passed", "No second model."),
    ]:
        report = Report(Path(file), name)
        assert report.status == status
        assert reason in report.summary()


def test_the_gradient_check_fails_if_a_turn_loses_the_end_of_its_context(monkeypatch):
    backward = PackedLearner.backward

    def forgetful(learner, paths, loss):
        last = paths[0].turns[-1]
        last.context_ids = last.context_ids[:-1]
        return backward(learner, paths, loss)

    monkeypatch.setattr(PackedLearner, "backward", forgetful)
    with pytest.raises(CheckError, match="The gradient is off"):
        gradient.compare(gradient.CASES[0], gradient.WHOLE_TREE, "cpu", {})


@pytest.mark.parametrize("is_backward", [False, True])
def test_only_a_kernel_in_a_compiled_backward_pass_counts_as_flex_attentions(is_backward):
    """A CPU launches no Triton kernel, so an operator records one inside a compiled function."""

    @torch.library.custom_op(f"test_{is_backward}::launch", mutates_args=())
    def launch(values: torch.Tensor) -> torch.Tensor:
        with torch.profiler.record_function("triton_tem_fused_0"):
            return values.clone()

    launch.register_fake(torch.empty_like)
    launch.register_autograd(lambda _, slope: launch(slope) if is_backward else slope)
    compiled = torch.compile(lambda values: launch(values) * 2, backend="aot_eager")
    values = torch.ones(2, requires_grad=True)
    kernels = gradient.flex_backward_kernels(lambda: compiled(values).sum().backward())
    assert kernels == (["triton_tem_fused_0"] if is_backward else [])


def test_a_shared_prefix_counts_once():
    episodes = [
        flops.Tokens([1, 2, 3, 4], [False, False, True, True]),
        flops.Tokens([9], [True]),
        flops.Tokens([1, 2, 3, 5], [False, False, True, True]),
    ]
    assert flops.count_work(episodes, shared=False) == (9, 5, 10 + 1 + 10, 5 + 5)
    assert flops.count_work(episodes, shared=True) == (6, 4, 10 + 1 + 4, 5 + 3)


@pytest.mark.parametrize("lora", [False, True])
def test_the_formula_counts_the_operations_that_torch_does(lora):
    model = make_network(random_models.TINY, "float32", "cpu", packing=False).model
    model.requires_grad_(not lora)
    length, sampled = 12, 5
    states = torch.randn(1, length, model.config.hidden_size, requires_grad=True)
    LastFeedForward(model).rows = torch.arange(length - sampled, length)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(inputs_embeds=states, logits_to_keep=sampled).logits.sum().backward()
    # torch's plain attention also computes the pairs that it then masks.
    work = flops.Work(length, sampled, attended_pairs=length**2, predicting_pairs=length**2)
    expected = pytest.approx(counter.get_total_flops(), rel=1e-3)
    assert flops.update_flops(model.config, work, lora=lora) == expected
