"""Divide GPUs between vLLM servers and learners. This is arithmetic, and touches no machine.

A card is named by its position: with 8 in a node, position 9 is the second node's second card.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

from forkgym.core.errors import UsageError

GIB = 2**30
Group = tuple[int, ...]
Parallel = Literal["ddp", "fsdp"]

_OVERHEAD = 3 * GIB
"""What a process needs beside weights, keys and values: CUDA, its buffers and a short pass."""
_SLEEPING_SERVER = 2 * GIB
"""What a server keeps while it sleeps: CUDA, and its graphs."""
_ROOMY_SHARE = 0.4
"""DDP is chosen while a learner's state leaves the rest of a card for long passes or a server."""
_MOST_SERVER_SHARE = 0.85
"""It is below vLLM's default, since new weights arrive through buffers outside that share."""
_SHARED_MARGIN = 0.1
"""The part of a shared card that stays free while a server is awake, for the weights check."""
_ROOMY_SEQUENCES = 4
_USUAL_CONTEXT = 8192
_EPISODES_PER_SERVER = (64, 512)


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """The cards of a run. The memory is that of the smallest, in bytes."""

    nodes: int = 1
    cards_per_node: int
    total: int
    free: int

    @property
    def cards(self) -> range:
        return range(self.nodes * self.cards_per_node)


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a run keeps in memory, in bytes."""

    served_weights: int
    learner_state: int
    """The weights, their gradient and the optimiser's state, all of which FSDP divides."""
    update_state: int = 0
    """The part of that which is off the card between two updates, if servers share the card."""
    undivided_state: int = 0
    """What a learner holds whole under FSDP too: a critic, and a teacher's embeddings."""
    gathered_state: int = 0
    """The whole weights that FSDP gathers for a pass, with their buffers and their gradient."""
    token_bytes: int
    """One token's keys and values."""
    max_context: int | None = None
    model_context: int | None = None
    """The model's own limit. Without `max_context`, vLLM starts only if that many tokens fit."""
    attention_heads: int
    """A server's number of cards must divide them."""


@dataclass(frozen=True, kw_only=True)
class Wishes:
    """What the run does, and what the user has set. None leaves the choice open."""

    learns: bool = True
    serves: bool = True
    is_asynchronous: bool = False
    sleep: bool | None = None
    parallel: Parallel | None = None
    servers: int | None = None
    server_cards: tuple[Group, ...] = ()
    cards_per_server: int | None = None
    server_share: float | None = None


@dataclass(frozen=True, kw_only=True)
class Division:
    """Which cards learn and which serve, and how."""

    learners: Group = ()
    parallel: Parallel = "ddp"
    learner_bytes: int = 0
    """The state that each learner holds."""
    resting_bytes: int = 0
    """The most that it holds while a server on its card is awake."""
    servers: tuple[Group, ...] = ()
    sleep: bool = False
    """Whether servers and learners take turns on the same cards."""
    server_share: float = 0.0
    """vLLM's `--gpu-memory-utilization`."""
    cached_tokens: int = 0
    """How many tokens' keys and values each server has room for."""
    episodes_per_server: int = 0
    """How many episodes in progress keep a server busy, if possible within its cache."""
    cached_episodes: int = 0
    """How many its cache holds, if they grow to the length that was planned for."""


def divide(hardware: Hardware, needs: Needs, wishes: Wishes) -> Division:
    """Choose what each card does.

    A synchronous run samples and learns in turn, so both use all cards. An asynchronous one does
    both at once, and gives each about half. A server gets the fewest cards that leave it room.

    Raises:
        UsageError: If there are too few cards, or the model does not fit.
    """
    if not wishes.serves:
        return _learning(tuple(hardware.cards), hardware, needs, wishes.parallel, sleep=False)
    sleep = _take_turns(hardware, wishes)
    possible, refusals = [], []
    for width in _widths(hardware, needs, wishes):
        for servers in _server_choices(hardware, wishes, width, sleep):
            if wishes.learns and not sleep and len(servers) * width == len(hardware.cards):
                continue  # no card is left to learn
            try:
                possible.append(_with_servers(servers, sleep, hardware, needs, wishes))
            except UsageError as refusal:
                refusals.append(refusal)
    if not possible:
        raise refusals[-1] if refusals else _too_few_cards(hardware, wishes, sleep)
    roomy = _ROOMY_SEQUENCES * _context(needs)
    return next((each for each in possible if each.cached_tokens >= roomy), possible[0])


def _take_turns(hardware: Hardware, wishes: Wishes) -> bool:
    if not wishes.learns or wishes.is_asynchronous:
        return False
    if wishes.sleep is not None:
        return wishes.sleep
    # Someone who names only some of the cards for the servers means the others to learn.
    named = {card for group in wishes.server_cards for card in group}
    return len(named) in (0, len(hardware.cards))


def _widths(hardware: Hardware, needs: Needs, wishes: Wishes) -> list[int]:
    """The numbers of cards that a server may have, from the smallest."""
    if wishes.server_cards:
        widths = {len(group) for group in wishes.server_cards}
        widths.add(wishes.cards_per_server or len(wishes.server_cards[0]))
        if len(widths) > 1:
            raise UsageError(
                "Each entry of vllm.devices must name the same number of cards, which is also "
                "that of any --tensor-parallel-size in vllm.args."
            )
        return [*widths]
    if wishes.cards_per_server:
        return [wishes.cards_per_server]
    most = hardware.cards_per_node
    return [width for width in (1, 2, 4, 8) if width <= most and not needs.attention_heads % width]


def _server_choices(
    hardware: Hardware, wishes: Wishes, width: int, sleep: bool
) -> list[tuple[Group, ...]]:
    """The ways to place servers of this width, from the most to the least preferred."""
    if wishes.server_cards:
        return [wishes.server_cards]
    size = hardware.cards_per_node
    places = [
        tuple(range(node * size + first, node * size + first + width))
        for node in range(hardware.nodes)
        for first in range(size % width, size, width)
    ]
    if wishes.servers:
        counts = [wishes.servers]
    elif sleep or not wishes.learns:
        counts = [len(places)]
    else:
        # Half of the cards, rounded up, and then fewer until the learners have enough.
        half = max(1, math.ceil(len(hardware.cards) / 2) // width)
        counts = [*range(min(half, len(places)), 0, -1)]
    # Servers take the last cards, so that the first rank is on the first.
    return [tuple(places[-count:]) for count in counts if 0 < count <= len(places)]


def _with_servers(
    servers: tuple[Group, ...], sleep: bool, hardware: Hardware, needs: Needs, wishes: Wishes
) -> Division:
    division = Division()
    if wishes.learns:
        serving = {card for group in servers for card in group}
        learners = tuple(card for card in hardware.cards if sleep or card not in serving)
        division = _learning(learners, hardware, needs, wishes.parallel, sleep=sleep)

    room = float(hardware.free)
    if sleep:
        room -= division.resting_bytes + max(_OVERHEAD, _SHARED_MARGIN * hardware.total)
    most_share = max(0, math.floor(100 * room / hardware.total) / 100)
    share = wishes.server_share or min(most_share, _MOST_SERVER_SHARE)
    left = hardware.free - (division.resting_bytes if sleep else 0)
    if share * hardware.total > left:
        raise UsageError(
            f"--gpu-memory-utilization {share:g} asks for {_gib(share * hardware.total)} of a "
            f"card, and {_gib(left)} are left for a server. Lower it, or leave it out."
        )

    width = len(servers[0])
    cache = width * (share * hardware.total - _OVERHEAD) - needs.served_weights
    tokens = int(cache / needs.token_bytes)
    if tokens < _context(needs):
        least = needs.served_weights + _context(needs) * needs.token_bytes + width * _OVERHEAD
        beside = " beside the learners" if sleep else ""
        raise UsageError(
            f"A server needs about {_gib(least)} for the model and a sequence of "
            f"{_context(needs)} tokens, and would have {_gib(width * share * hardware.total)} on "
            f"{width} of the cards{beside}. Use more GPUs, a smaller model or a lower "
            "max_context. --backend local samples without a second copy of the model."
        )
    if not needs.max_context and tokens < (needs.model_context or 0):
        raise UsageError(
            f"A server would have room for about {tokens} tokens, and vLLM does not start unless "
            f"the model's limit of {needs.model_context} fits. Set max_context."
        )
    fewest, most = _EPISODES_PER_SERVER
    episodes = 2 * tokens // _context(needs)  # on average, an episode is half way through
    return replace(
        division,
        servers=servers,
        sleep=sleep,
        server_share=share,
        cached_tokens=tokens,
        cached_episodes=episodes,
        episodes_per_server=min(most, max(fewest, episodes)),
    )


def _learning(
    learners: Group, hardware: Hardware, needs: Needs, parallel: Parallel | None, *, sleep: bool
) -> Division:
    """A division with these learners, under DDP if that leaves them room and otherwise FSDP."""
    # A sequence's keys and values are kept together with their gradient in float32.
    working = _OVERHEAD + 3 * _context(needs) * needs.token_bytes
    working += _SLEEPING_SERVER if sleep else 0
    whole = needs.learner_state + needs.undivided_state
    is_roomy = whole <= min(_ROOMY_SHARE * hardware.free, hardware.free - working)
    chosen = parallel or ("ddp" if is_roomy or len(learners) == 1 else "fsdp")
    slices = len(learners) if chosen == "fsdp" else 1
    held = needs.learner_state // slices + needs.undivided_state
    gathered = needs.gathered_state if slices > 1 else 0
    working += gathered
    if held + working > hardware.free:
        advice = "Use more GPUs, LoRA, a smaller model or a lower max_context."
        if parallel == "ddp":
            advice = f"Unset compute.parallel, so that FSDP can divide the weights. {advice}"
        raise UsageError(
            f"The model does not fit: a learner, as one of {len(learners)}, needs about "
            f"{_gib(held + working)}, and a card has {_gib(hardware.free)} free. {advice}"
        )
    # The weights check gathers too, but with no gradient and no layer ahead.
    resting = held - needs.update_state // slices + gathered // 2
    return Division(learners=learners, parallel=chosen, learner_bytes=held, resting_bytes=resting)


def _too_few_cards(hardware: Hardware, wishes: Wishes, sleep: bool) -> UsageError:
    servers = len(wishes.server_cards) or wishes.servers or 1
    width = len(wishes.server_cards[0]) if wishes.server_cards else wishes.cards_per_server or 1
    need = f"The servers need {servers * width}, with {width} in one machine for each"
    advice = "Give more, or start fewer servers."
    if wishes.learns and not sleep:
        need += ", and a learner needs another"
        unset = "staleness" if wishes.is_asynchronous else "vllm.sleep"
        advice = f"Give more, or unset {unset} so that they take turns on the same cards."
    return UsageError(f"Too few GPUs: the run has {len(hardware.cards)}. {need}. {advice}")


def _context(needs: Needs) -> int:
    """The length of the sequences to plan for. Few episodes reach a model's own limit."""
    return needs.max_context or _USUAL_CONTEXT


def _gib(size: float) -> str:
    return f"{size / GIB:.0f} GiB"
