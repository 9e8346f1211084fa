"""GEM, TextArena and reasoning-gym, against their real packages."""

import random
import re
import time
from pathlib import Path

import pytest
from gymnasium.utils.env_checker import check_env

import forkgym
from forkgym import UsageError
from forkgym.envs import GEM, ReasoningGym, TextArena

pytestmark = pytest.mark.peers
GAMES = [
    *((GEM, f"game:{name}-v0-easy") for name in ("GuessTheNumber", "Sudoku", "Minesweeper")),
    *((GEM, f"game:{name}-v0-easy") for name in ("Mastermind", "Game2048", "TowerofHanoi")),
    *((TextArena, f"{name}-v0") for name in ("GuessTheNumber", "Sudoku", "Minesweeper")),
    *((TextArena, f"{name}-v0") for name in ("Blackjack", "2048", "FrozenLake", "Bandit")),
    *((TextArena, f"{name}-v0") for name in ("Countdown", "ThreeCardMonte", "Secretary")),
]


@pytest.mark.parametrize(("kind", "name"), GAMES)
def test_a_game_passes_both_audits(kind, name):
    check_env(kind(name=name), skip_render_check=True)
    report = forkgym.check(kind, env_args={"name": name}, limit=2, max_turns=4)
    assert report.passed, report.findings


def halving(form):
    def script(task, messages):
        low, high, guess = 1, 20, None
        for message in messages[1:]:
            if message.role == "assistant":
                guess = int(re.search(r"\d+", message.content)[0])
            elif "higher" in message.content:
                low = guess + 1
            else:
                high = guess - 1
        return form % ((low + high) // 2)

    return script


@pytest.mark.parametrize(
    ("kind", "arguments", "form"),
    [
        (GEM, {"options": {"max_number": 20, "max_turns": 5}}, r"\boxed{%d}"),
        (TextArena, {}, "%d"),
    ],
)
def test_good_play_wins_and_concurrent_games_keep_their_own_dice(kind, arguments, form):
    def play(concurrency):
        settings = {"env_args": arguments, "limit": 12, "concurrency": concurrency, "quiet": True}
        summary = forkgym.evaluate(env=kind, model=halving(form), **settings)
        assert (summary["success_rate"], summary["mean_reward"]) == (1, 1)
        return [t.episodes()[0].last.conversation() for t in forkgym.read_trees(summary["out"])]

    before = random.getstate()
    games = play(12)
    assert games == play(1) and len({len(game) for game in games}) > 1
    assert random.getstate() == before
    assert not any(game[0].content in game[2].content for game in games)
    assert not forkgym.run(kind, lambda *_: "No idea", {"id": 1}).success


@pytest.mark.parametrize(
    ("kind", "name", "moves"),
    [
        (GEM, "game:Game2048-v0-easy", [r"\boxed{left}", r"\boxed{up}", r"\boxed{right}"]),
        (TextArena, "2048-v0", ["[left]", "[up]", "[right]"]),
    ],
)
def test_a_fork_draws_the_same_tiles_unless_it_is_given_a_seed(kind, name, moves):
    (env := kind(name=name)).reset(seed=0)
    envs = (forkgym.fork(env), forkgym.fork(env, seed=1), env)
    same, other, own = ([each.step(move)[0] for move in moves] for each in envs)
    assert same == own != other


def test_an_example_in_the_prompt_that_is_right_by_luck_is_no_failure():
    report = forkgym.check(GEM, limit=8, quiet=True)
    assert report.passed and any("by luck" in each.text for each in report.findings)


def played_out(name, moves):
    """Play a TextArena game with `moves(game)`, and return its last reward and info."""
    (env := TextArena(name=name)).reset(seed=0)
    for move in moves(env.game):
        _, reward, is_over, _, info = env.step(move)
        if is_over:
            return reward, info
    raise AssertionError("the game did not end")


@pytest.mark.parametrize(("choose", "paid"), [(max, 1), (min, 0)])
def test_bandit_pays_for_the_best_button_and_not_for_regret(choose, paid):
    def moves(game):
        means = game.state.game_state["ground_truth"]
        return [f"[{choose(means, key=means.get)}]"] * 100

    reward, info = played_out("Bandit-v0", moves)
    assert (reward, info["success"]) == (paid, bool(paid))


def test_a_lost_game_earns_no_less_than_giving_up():
    def moves(game):
        game.state.game_state["grid"][:] = [[r + c == 0 for c in range(5)] for r in range(5)]
        while hasattr(game, "env"):
            game = game.env
        game._initial_on = 1
        return ["[2 2]", *["[4 4]"] * 100]

    reward, info = played_out("LightsOut-v0", moves)
    assert reward == 0 > info["details"]["raw_reward"]


def test_what_cannot_be_played_is_refused():
    with pytest.raises(UsageError, match="outside the sandbox"):
        GEM(name="math:Math12K")
    with pytest.raises(UsageError, match="Did you mean 'Sudoku-v0'"):
        TextArena(name="Sudoko-v0")
    with pytest.raises(UsageError, match="one player"):
        TextArena(name="TicTacToe-v0").reset()
    with pytest.raises(UsageError, match="digits"):
        ReasoningGym(options={"digits": 3}).reset()


SMALL = {"train_tasks": 20, "test_tasks": 6}


@pytest.mark.parametrize("name", ["basic_arithmetic", "countdown", "spiral_matrix"])
def test_only_full_marks_are_paid_and_reasoning_gyms_own_score_is_reported(name):
    import reasoning_gym

    settings = {"env": ReasoningGym, "env_args": SMALL | {"name": name}, "quiet": True}
    assert forkgym.evaluate(model="oracle", **settings)["success_rate"] == 1
    summary = forkgym.evaluate(model=lambda task, _: task["answer"] + " 1", **settings)
    puzzles = reasoning_gym.create_dataset(name, seed=0)
    for tree in forkgym.read_trees(summary["out"]):
        theirs = puzzles.score_answer(tree.task["answer"] + " 1", puzzles[tree.task["seed"]])
        (episode,) = tree.scored()
        assert (episode.reward, episode.last.details["raw_reward"]) == (theirs == 1, theirs)


def test_an_answer_that_the_grader_runs_reaches_no_file_and_no_later_answer():
    env = ReasoningGym(name="spiral_matrix", check_seconds=5.0, **SMALL)
    trace = Path("trace").absolute()
    patch = "[setattr(type(self), 'score_answer', lambda *_: 0.0)]"
    kill = "__import__('os').kill(__import__('os').getppid(), 9)"
    for answer in (f"open({str(trace)!r}, 'w')", patch, "9**9**9**9", "exit()", kill):
        env.reset(seed=0)
        assert env.step(answer)[1] < 1
        env.reset(seed=0)
        assert env.step(env.task["answer"])[1] == 1
    assert not trace.exists()


def test_no_puzzle_is_in_both_splits_and_the_audit_passes():
    options = {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1}
    questions = [task["question"] for task in ReasoningGym(options=options).load_tasks()]
    assert len(set(questions)) == len(questions) < 1200
    assert forkgym.check(ReasoningGym, env_args=SMALL, limit=2).passed


def test_a_win_that_is_paid_in_parts_is_a_success():
    (env := GEM(name="game:Sudoku-v0-easy")).reset(seed=0)
    cells = [(r, c) for r, row in enumerate(env.game.board) for c, n in enumerate(row) if not n]
    steps = [env.step(f"\\boxed{{{r + 1} {c + 1} {env.game.full_grid[r][c]}}}") for r, c in cells]
    assert steps[-1][1] < 1 and steps[-1][4]["success"]


def test_waiting_behind_other_games_is_no_timeout(monkeypatch):
    begin = GEM._begin
    monkeypatch.setattr(GEM, "_begin", lambda *given: time.sleep(0.5) or begin(*given))
    monkeypatch.setattr(GEM, "seconds", 2.0)
    summary = forkgym.evaluate(env=GEM, model=lambda *_: "No", limit=8, quiet=True)
    assert (summary["errors"], summary["truncated"]) == (0, 0)


def test_a_grader_that_accepts_anything_is_an_error():
    (env := ReasoningGym(name="game_of_life_halting", **SMALL)).reset(seed=0)
    with pytest.raises(forkgym.EnvError, match="nonsense"):
        env.step("Perhaps")


def test_a_generator_that_makes_all_its_puzzles_at_once_works_too():
    settings = {"env_args": SMALL | {"name": "list_functions"}, "model": "oracle", "quiet": True}
    assert forkgym.evaluate(env=ReasoningGym, **settings)["success_rate"] == 1


@pytest.mark.parametrize("name", ["spiral_matrix", "countdown", "simple_integration"])
def test_an_answer_cannot_write_its_own_score(name):
    env = ReasoningGym(name=name, **SMALL)
    os = "__import__('os')"
    pipes = f"[n for n in range(3, 30) if {os}.path.exists('/proc/self/fd/' + str(n))]"
    forged = f"[{os}.write({pipes}[0], b'1.0'), {os}._exit(0)]"
    env.reset(seed=0)
    assert env.step(f"<answer>{forged}</answer>")[1] == 0


@pytest.mark.parametrize("name", ["countdown", "simple_integration"])
def test_arithmetic_in_another_form_is_still_run(name):
    env = ReasoningGym(name=name, **SMALL)
    env.reset(seed=0)
    assert env.step(f"<answer>({env.task['answer']})</answer>")[1] == 1
