"""What the recipes with guided episodes need beside the toy task: criteria, and a peer's run."""

import dataclasses
from pathlib import Path

import torch
import transformers

from forkgym import Message, Task, ToolCall
from forkgym.core import Tree, Turn, tree_format
from tests.support.toy import Agree, save_babbler


class Judged(Agree):
    """Read, then agree."""

    async def score(self, answer):
        met = {"Read the skill a.": self.read == ["a"], "Agree.": answer.lower().endswith("yes.")}
        self.add_details(unmet_criteria=[text for text, is_met in met.items() if not is_met])
        return await super().score(answer)


def peer_tree(task, *skills, result="#" * 200):
    """A group of the toy task, in which each episode reads one of these skills and agrees."""
    tree = Tree(Task(task))
    for rank, skill in enumerate(skills):
        call = Message("assistant", tool_calls=(ToolCall("read_skill", {"name": skill}, "c"),))
        answer = dataclasses.replace(Message("tool", result), name="read_skill", tool_call_id="c")
        first = tree.add(Turn(rank=rank, origin="start", message=call, observation=(answer,)))
        ending = {"reward": float(skill == "a"), "success": skill == "a", "terminated": True}
        tree.add(Turn(parent=first, message=Message("assistant", "yes."), **ending))
    return tree


def write_peer(trees):
    """Store trees in the current folder, and give the settings that make them the guide."""
    file = Path("peer.jsonl").resolve()
    file.write_text("".join(f"{tree_format.dumps(tree)}\n" for tree in trees))
    return {"guide": {"source": str(file)}}


def a_peer():
    return write_peer(peer_tree(task, "a", "b") for task in Agree().load_tasks())


def a_peer_and_its_like():
    """A peer, and a babbler that can end its turn as a given reply does, and so finds it likely."""
    folder = save_babbler(Path("like").resolve())
    end = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("<|im_end|>")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        model.lm_head.bias[end] = 0
    model.save_pretrained(folder)
    return a_peer() | {"model": folder}


INPUTS = {"rgr_grpo": lambda: {"env": Judged}, "graft": a_peer_and_its_like}
"""By recipe, what makes the settings without which it would never act."""
