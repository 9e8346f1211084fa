import itertools
from statistics import fmean

import numpy as np
import pytest

from forkgym.envs import read_tasks
from forkgym.harness.metrics import stats
from forkgym.harness.metrics.intervals import Mean, flip_size, paired, pass_at, pass_hat, t_quantile
from tests.support import kit


def tree(*outcomes):
    """None is an error."""
    return kit.flat_tree(
        *(
            [{"error": "down"} if won is None else {"reward": won, "success": won == 1}]
            for won in outcomes
        )
    )


def test_both_pass_rates_equal_an_enumeration():
    for n in range(1, 9):
        for wins, k in itertools.product(range(n + 1), range(1, n + 1)):
            draws = list(itertools.combinations([1] * wins + [0] * (n - wins), k))
            assert pass_at(k, wins, n) == pytest.approx(fmean(map(any, draws)))
            assert pass_hat(k, wins, n) == pytest.approx(fmean(map(all, draws)))


def test_the_recorded_airline_run_gives_its_authors_figures():
    tasks = {}
    for run in read_tasks(kit.shared("data/tau-bench/airline/gpt-4o-airline.json.gz")):
        tasks.setdefault(run["task_id"], []).append(run["reward"])
    figures = stats.summarize([tree(*rewards) for rewards in tasks.values()], 4).figures()
    assert [round(figures[f"pass^{k}"], 3) for k in (1, 2, 3, 4)] == [0.420, 0.273, 0.220, 0.200]


def test_a_task_with_too_few_scored_episodes_is_left_out_of_that_k_alone():
    found = stats.summarize([tree(1, None), tree(1, 0), tree(None, None)], 2).figures()["estimates"]
    assert (found["pass@1"]["value"], found["pass@1"]["tasks"]) == (0.75, 2)
    assert (found["pass^2"]["value"], found["pass^2"]["tasks"]) == (0, 1)
    assert found["success_rate_with_errors"]["value"] == pytest.approx(2 / 6)


def mean_of(tasks):
    mean = Mean()
    for values in tasks:
        mean.add(*values)
    return mean


def test_intervals_cover_the_truth():
    """The grid of docs/measurements.md. A task's own rate is drawn from a beta distribution."""
    rng, covered = np.random.default_rng(0), {}
    grid = itertools.product((50, 200), (1, 4), (0.05, 0.3, 0.5, 0.9), (0.5, 5))
    for tasks, n, p, evenness in grid:
        a, b = p * evenness, (1 - p) * evenness
        truths = {"success": p, "reward": 3 * p - 1}
        if n > 1:
            truths["pass@4"] = 1 - np.prod([(b + i) / (a + b + i) for i in range(4)])
            truths["pass^4"] = np.prod([(a + i) / (a + b + i) for i in range(4)])
        for _ in range(100):
            wins = rng.random((tasks, n)) < rng.beta(a, b, (tasks, 1))
            data = {
                "success": wins,
                "reward": 3 * wins - 1 + rng.normal(0, 0.5, wins.shape),
                "pass@4": wins.any(1, keepdims=True),
                "pass^4": wins.all(1, keepdims=True),
            }
            for name, truth in truths.items():
                low, high = mean_of(data[name].tolist()).fitting_interval()
                covered.setdefault(name, []).append(low <= truth <= high)
    rates = {name: fmean(each) for name, each in covered.items()}
    print(rates)
    assert all(0.93 <= rate <= 0.97 for rate in rates.values()), rates


def test_paired_intervals_cover_the_truth():
    rng, covered = np.random.default_rng(0), []
    for tasks, n, gain in itertools.product((50, 200), (1, 4), (0, 0.05, 0.2)):
        for _ in range(200):
            rates = rng.beta(1, 1, (tasks, 1))
            both = (rates, rates + gain * (1 - rates))
            a, b = (rng.random((tasks, n)) < each for each in both)
            flip = flip_size([*a.tolist(), *b.tolist()])
            _, (low, high) = paired((b.mean(1) - a.mean(1)).tolist(), flip)
            covered.append(low <= gain / 2 <= high)
    print(fmean(covered))
    assert 0.93 <= fmean(covered) <= 0.97


def test_a_perfect_or_a_zero_score_is_not_certain():
    assert mean_of([[0] * 4] * 50).fitting_interval() == pytest.approx((0, 0.0713), abs=1e-4)
    assert mean_of([[1]] * 50).fitting_interval() == pytest.approx((0.9287, 1), abs=1e-4)
    nearly = mean_of([[1 - 1e-16], [1 + 2e-16]] * 25)
    assert nearly.fitting_interval() == pytest.approx((0.9287, 1), abs=1e-4)
    assert mean_of([[7]] * 50).fitting_interval() is None
    _, (low, high) = paired([0] * 50, 1)
    assert low < -0.04 and high > 0.04


def test_repeating_the_same_episodes_does_not_narrow_an_interval():
    once, often = (mean_of([[n % 2] * copies for n in range(20)]) for copies in (1, 50))
    assert once.fitting_interval() == pytest.approx(often.fitting_interval())
    assert flip_size([[0] * 8, [1] * 8]) == 1 and flip_size([[0, 1] * 4] * 2) == 1 / 8


def test_students_interval_matches_the_tables_also_far_from_zero():
    assert [t_quantile(n) for n in (6, 10, 49)] == pytest.approx([2.447, 2.228, 2.010], abs=1e-3)
    low, high = mean_of([[1e9 + value] for value in (1, 2, 3, 4, 5)]).interval()
    assert (low - 1e9, high - 1e9) == pytest.approx((1.037, 4.963), abs=1e-3)
