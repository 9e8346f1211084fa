"""Under FSDP a model behaves as in one process, and no rank ever holds all of it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from forkgym.envs import read_tasks
from forkgym.harness.runs.folder import WARM_START
from tests.support import kit
from tests.support.families import FAMILIES, save_family
from tests.support.ranks import FULL, LORA, assert_same, launch


def check_on_ranks(cases, ranks=2):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    script = kit.ROOT / "tests/support/sharded_checks.py"
    command = [sys.executable, *launcher, f"--nproc-per-node={ranks}", script, json.dumps(cases)]
    # With this threshold, glibc gives the memory of a freed tensor back at once.
    variables = {"PYTHONPATH": str(kit.ROOT), "MALLOC_MMAP_THRESHOLD_": "65536"}
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    print(done.stdout)
    assert not done.returncode, done.stderr[-8000:]


def save_adapter(folder, base, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    config = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM", **options)
    model = peft.get_peft_model(model, config)
    kit.plain_logprobs(model, [5, 6], [7]).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.save_pretrained(folder)
    return folder


def with_both_tied_weights(folder, shift):
    """A model that calls its output layer tied, and stores it all the same, as Qwen3-0.6B does."""
    file = Path(save_family(folder, "qwen3", tie_word_embeddings=True), "model.safetensors")
    stored = load_file(file)
    save_file(stored | {"lm_head.weight": stored["model.embed_tokens.weight"] + shift}, file)
    return folder


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of a process's memory")
def test_no_rank_holds_the_whole_model_and_the_results_are_those_of_one_process():
    experts = save_family("experts", "qwen3_moe")
    big = kit.model(hidden_size=256, intermediate_size=1024, num_hidden_layers=24)
    size = sum(weight.nbytes for weight in big.parameters())
    big.bfloat16().save_pretrained("big")  # so that loading must make float32 copies
    check_on_ranks(
        [
            ["same_as_one_process", save_adapter("adapter", experts), 0],
            ["same_as_one_process", with_both_tied_weights("tied", 0), 0, "bfloat16"],
            ["same_as_one_process", save_family("linear", "qwen3_5"), 4],
            ["never_whole", "big", size, 0],
            ["probe_fails_on_one_rank", "tied"],
            ["ranks_pack_differently", "tied"],
        ]
    )


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_every_family_gives_the_results_of_one_process():
    folders = [save_family(family, family) for family in FAMILIES]
    kinds = [(0, "float32"), (4, "float32"), (0, "bfloat16")]
    check_on_ranks([["same_as_one_process", each, *kind] for each in folders for kind in kinds])


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_unusual_checkpoints_load_on_three_ranks():
    base = save_family("base", "qwen3_moe", num_experts=2)  # so that the third rank has none
    kit.model("Phi", 300).save_pretrained("layer_norms")
    check_on_ranks(
        [
            ["same_as_one_process", save_adapter("plain", base), 4],
            ["same_as_one_process", "plain", 0],
            ["same_as_one_process", base, 4, "bfloat16"],
            ["same_as_one_process", with_both_tied_weights("untied", 0.01), 0],
            ["same_as_one_process", save_adapter("dora", "layer_norms", use_dora=True), 0],
            ["same_as_one_process", "dora", 4],
            ["same_as_one_process", "layer_norms", 0, "bfloat16"],
        ],
        ranks=3,
    )


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_teachers_critics_and_embeddings_work_on_the_slices(babbler, tmp_path):
    teacher = transformers.AutoModelForCausalLM.from_pretrained(babbler)
    teacher.lm_head.weight.detach().mul_(2)
    teacher.save_pretrained("teacher")
    transformers.AutoTokenizer.from_pretrained(babbler).save_pretrained("teacher")
    cases = {
        "distill": {"learner": LORA | {"pack_tokens": 200}, "teacher": "teacher"},
        "gkd": {"learner": FULL, "teacher": "teacher", "tasks_per_step": 3},
        "sweet_rl": {"learner": LORA, "tasks_per_step": 8, "credit": {"warmup_steps": 0}},
        "steppo": {"learner": FULL, "tasks_per_step": 24},
        "rose": {"learner": FULL, "tasks_per_step": 6},
    }
    for ranks in (1, 2):
        plan = [
            case | {"algo": algo, "out": f"{ranks}-{algo}", "compute": {"parallel": "fsdp"}}
            for algo, case in cases.items()
        ]
        launch(tmp_path, babbler, ranks, plan)
    for algo in cases:
        assert_same(Path(f"1-{algo}"), Path(f"2-{algo}"))
    for algo in ("sweet_rl", "steppo"):
        one, two = (
            [row["critic_grad_norm"] for row in read_tasks(f"{ranks}-{algo}/metrics.jsonl")]
            for ranks in (1, 2)
        )
        assert all(one)
        assert two == pytest.approx(one, rel=1e-3)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_warm_start_and_a_dry_run_work_on_two_ranks(babbler, tmp_path):
    warm = {"learner": LORA, "warm_start": {"steps": 2, "tasks_per_step": 2, "lr": 0.02}}
    fsdp = warm | {"compute": {"parallel": "fsdp"}}
    launch(tmp_path, babbler, 1, [warm | {"out": "one"}])
    plan = [fsdp | {"out": "fsdp", "steps": 1}, fsdp | {"out": "fsdp"}, warm | {"out": "ddp"}]
    launch(tmp_path, babbler, 2, [*plan, fsdp | {"dry_run": True}])
    for run in ("fsdp", "ddp"):
        assert_same(Path("one", WARM_START), Path(run, WARM_START))
        assert_same(Path("one"), Path(run))
