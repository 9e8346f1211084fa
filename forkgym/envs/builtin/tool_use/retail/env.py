"""`forkgym/Retail-v0`: serve a customer of an online shop, by its policy."""

import contextlib
import copy
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from forkgym.core.errors import UsageError
from forkgym.core.messages import Message, ToolCall
from forkgym.core.rewards import Score
from forkgym.core.settings import checked_options
from forkgym.core.task import SOURCE, Task, digest
from forkgym.envs.builtin.tool_use.retail import files
from forkgym.envs.builtin.tool_use.retail.calculator import calculated
from forkgym.envs.builtin.tool_use.retail.database import Record
from forkgym.envs.builtin.tool_use.retail.outputs import tells, tells_officially, without_echoes
from forkgym.envs.builtin.tool_use.retail.store import OfficialStore, Store
from forkgym.envs.data import fields
from forkgym.envs.registry import register
from forkgym.envs.tool import tool
from forkgym.envs.tool_env import ToolEnv
from forkgym.envs.wrappers.simulated_user import Player, User

OrderId = Annotated[str, Field(description="With its #, as in #W1234567.")]
Items = Annotated[list[str], Field(description="Item ids, not product ids. One for each unit.")]
_TRANSFER = "transfer_to_human_agents"
_WRITES = ("cancel_", "modify_", "return_", "exchange_")
"""How the names of the tools that change the database begin."""


@register("forkgym/Retail-v0")
class Retail(ToolEnv):
    """Serve a customer of an online shop, by the policy of tau-bench's retail domain."""

    max_turns = 30
    timeout = None  # the simulated user has a separate deadline, and missing it is an error

    @checked_options
    def __init__(
        self, *, folder: str | os.PathLike[str] | None = None, user: Player | None = None
    ) -> None:
        """Load the shop's data, and choose who plays the customer.

        Args:
            folder: Your copy of tau-bench's folder `envs/retail`. It is required.
            user: The customer, who is required too: the settings of an OpenAI-compatible
                endpoint, a function, `FILE.py:function`, or `"script"` for tests.

        Raises:
            UsageError: If an option is missing or not valid, or the folder lacks a file.

        Example:
            env = Retail(folder="tau-bench/tau_bench/envs/retail", user="script")
        """
        if folder is None or user is None:
            raise UsageError(
                "Retail needs env_args.folder, your copy of tau-bench's envs/retail, and a "
                "customer: env_args.user.model (and .base_url), or env_args.user=script."
            )
        self.folder = Path(folder).expanduser()
        self.domain = files.load_domain(self.folder)
        self.system_prompt = self.domain.policy
        self.user = User(user)

    def load_tasks(self) -> Iterator[Task]:
        if not (tasks := list(files.own_tasks(self.folder))):
            raise UsageError(f"{self.folder} has no tasks_test.json or .py. Give --data.")
        return iter(tasks)

    def prepare_tasks(self, rows: Sequence[Task]) -> list[Task]:
        def read(row: Task) -> dict[str, Any]:
            task = files.read_task(row)
            for action in task["actions"]:
                if action["name"] not in self._tools:
                    raise ValueError(f"there is no tool {action['name']!r}")
                self._tools[action["name"]].check(action["kwargs"])
            # Where the database cannot show that the agent did its work, the customer's id can.
            user_id = fields.text(row, "user_id")
            customer = self.domain.tables["users"].get(user_id)
            if customer and not self._changes(_gold_calls(task), Store):
                task |= {"user_id": user_id, "email": customer["email"]}
            return task | {SOURCE: self.domain.hash}  # so that a run notices another database

        return fields.convert(rows, read)

    async def start(self, task: Task) -> str:
        self.store = Store(self.domain)
        self.calls: list[tuple[ToolCall, str | None]] = []
        """Each call so far with its result, which is None if the call failed."""
        self.learned: set[str] = set()
        """A hash of each call with its result, for the state key."""
        return await self.user.begin(task["instruction"], int(self.np_random.integers(2**31)))

    async def respond(self, message: Message) -> str | None:
        said = await self.user.answer(message.content, int(self.np_random.integers(2**31)))
        if said is None:
            self.finish()
        return said

    async def _invoke(self, call: ToolCall) -> tuple[str, bool]:
        text, failed = await super()._invoke(call)
        self.calls.append((call, None if failed else text))
        self.learned.add(digest(call.name, call.arguments, text))
        return text, failed

    @tool
    def find_user_id_by_email(self, email: str) -> str:
        """The id of the customer with this email address."""
        return self._find(lambda user: user["email"].lower() == email.lower())

    @tool
    def find_user_id_by_name_zip(self, first_name: str, last_name: str, zip: str) -> str:
        """The id of the customer with this name and zip code."""
        wanted = (first_name.lower(), last_name.lower(), zip)

        def matches(user: Record) -> bool:
            first, last = user["name"]["first_name"].lower(), user["name"]["last_name"].lower()
            return (first, last, user["address"]["zip"]) == wanted

        return self._find(matches)

    def _find(self, matches: Any) -> str:
        for id in self.domain.tables["users"]:
            if matches(self.store.read("users", id)):
                return id
        raise LookupError("there is no such customer")

    @tool
    def get_user_details(self, user_id: str) -> Record:
        """A customer's address, payment methods and order ids."""
        return self.store.read("users", user_id)

    @tool
    def get_order_details(self, order_id: OrderId) -> Record:
        """An order's status, items, address and payments."""
        return self.store.read("orders", order_id)

    @tool
    def get_product_details(self, product_id: str) -> Record:
        """A product's variants, each with its item id, options, price and availability."""
        return self.store.read("products", product_id)

    @tool
    def list_all_product_types(self) -> Record:
        """Every product's name and id."""
        return dict(sorted((p["name"], id) for id, p in self.domain.tables["products"].items()))

    @tool
    def calculate(self, expression: Annotated[str, Field(max_length=1000)]) -> str:
        """Arithmetic with + - * / and parentheses, to two decimals."""
        return calculated(expression)

    @tool
    def think(self, thought: str) -> str:
        """Note a thought. It changes nothing, and the customer does not see it."""
        return "Noted."

    @tool
    def cancel_pending_order(
        self, order_id: OrderId, reason: Literal["no longer needed", "ordered by mistake"]
    ) -> Record:
        """Cancel a pending order and refund it."""
        return self.store.cancel(order_id, reason)

    @tool
    def modify_pending_order_address(
        self,
        order_id: OrderId,
        address1: str,
        address2: str,
        city: str,
        state: str,
        country: str,
        zip: str,
    ) -> Record:
        """Send a pending order elsewhere. Write state and country short, as in CA and USA."""
        order = self.store.order(order_id, "pending")
        order["address"] = _address(address1, address2, city, country, state, zip)
        return order

    @tool
    def modify_user_address(
        self,
        user_id: str,
        address1: str,
        address2: str,
        city: str,
        state: str,
        country: str,
        zip: str,
    ) -> Record:
        """Change a customer's default address. Write state and country short, as in CA and USA."""
        user = self.store.write("users", user_id)
        user["address"] = _address(address1, address2, city, country, state, zip)
        return user

    @tool
    def modify_pending_order_items(
        self, order_id: OrderId, item_ids: Items, new_item_ids: Items, payment_method_id: str
    ) -> Record:
        """Swap items of a pending order for other variants, in pairs. It is the last change."""
        return self.store.change_items(order_id, item_ids, new_item_ids, payment_method_id)

    @tool
    def modify_pending_order_payment(self, order_id: OrderId, payment_method_id: str) -> Record:
        """Pay a pending order with another of the customer's methods."""
        return self.store.change_payment(order_id, payment_method_id)

    @tool
    def return_delivered_order_items(
        self, order_id: OrderId, item_ids: Items, payment_method_id: str
    ) -> Record:
        """Start a return. A delivered order has one return or one exchange."""
        return self.store.take_back(order_id, item_ids, payment_method_id)

    @tool
    def exchange_delivered_order_items(
        self, order_id: OrderId, item_ids: Items, new_item_ids: Items, payment_method_id: str
    ) -> Record:
        """Start an exchange for other variants, in pairs. An order has one return or exchange."""
        return self.store.exchange(order_id, item_ids, new_item_ids, payment_method_id)

    @tool
    def transfer_to_human_agents(self, summary: str) -> str:
        """Hand over what the other tools cannot do. This ends the conversation."""
        self.finish()
        return "Transferred."

    def score(self, answer: str) -> Score:
        """Succeed if the database is as the gold calls leave it, and the outputs were told.

        The verdict of tau-bench's own grader, which also pays for guesses and for doing nothing,
        is the detail `official_success`.
        """
        gold, outputs = _gold_calls(self.task), self.task["outputs"]
        said = [m.content for m in self.user.messages if m.role == "assistant"]
        wanted = self._changes(gold, Store)
        is_right = self.store.changes() == wanted
        has_told = self._has_told(said)
        has_worked = bool(wanted) or self._has_worked(gold)

        done = [call for call, result in self.calls if result is not None]
        is_same = self._changes(done, OfficialStore) == self._changes(gold, OfficialStore)
        self.add_details(
            official_success=float(is_same and tells_officially(said, outputs)),
            database_right=is_right,
            outputs_told=has_told,
            work_done=has_worked,
        )
        return {"success": is_right and has_told and has_worked}

    def _changes(self, calls: Iterable[ToolCall], kind: type[Store]) -> dict[str, Record]:
        """The records that some calls change in a fresh store of this kind."""
        shop = copy.copy(self)
        shop.store = kind(self.domain)
        for call in calls:
            if call.name.startswith(_WRITES):
                arguments = self._tools[call.name].check(call.arguments)
                with contextlib.suppress(LookupError, ValueError):  # some gold calls are refused
                    getattr(shop, call.name)(**arguments)
        return shop.store.changes()

    def _has_told(self, said: Sequence[str]) -> bool:
        """Whether the agent told the outputs, judged against what it did not write itself."""
        if not self.task["outputs"]:
            return True
        shown, calculations = [], []
        typed: set[tuple[str, str]] = set()
        for call, result in self.calls:
            if result is None:
                continue
            if call.name == "calculate":
                calculations.append((call.arguments["expression"], result))
            else:
                shown.append(result)
            if call.name.endswith("_address"):
                typed.update(call.arguments.items())
        # Results repeat an address that the agent typed, which is no source for its numbers.
        for field, text in typed:
            if text not in self.domain.text_fields.get(field, ()):
                quoted = json.dumps(text, ensure_ascii=False)
                shown = [
                    result.replace(f'"{field}": {quoted}', f'"{field}": ""') for result in shown
                ]
        known = [self.domain.policy, *shown, *without_echoes(self.user.messages)]
        values = self.domain.text_fields.values()
        return tells(said, self.task["outputs"], known, calculations=calculations, fields=values)

    def _has_worked(self, gold: Sequence[ToolCall]) -> bool:
        """Whether the agent looked into a task whose gold calls leave the database as it is.

        It must have identified the customer, as the policy asks, and named an order of the gold
        calls. Where the gold calls end in a transfer and there is nothing to tell, so must its own.
        """
        if gold and not self.calls:
            return False
        found = {result for call, result in self.calls if call.name.startswith("find_user_id")}
        if "user_id" in self.task and self.task["user_id"] not in found:
            return False
        orders = [call.arguments["order_id"] for call in gold if "order_id" in call.arguments]
        if orders and not any(call.arguments.get("order_id") in orders for call, _ in self.calls):
            return False
        if not self.task["outputs"] and any(call.name == _TRANSFER for call in gold):
            return any(call.name == _TRANSFER and result for call, result in self.calls)
        return True

    key_holds_history = True  # so a bonus must not count these keys as states

    def state_key(self) -> str:
        talk = [message.content for message in self.user.messages]
        return digest(self.task.fingerprint, self.store.changes(), sorted(self.learned), talk)

    @staticmethod
    def oracle(task: Mapping[str, Any], messages: Sequence[Message]) -> Message:
        """Reply with the gold calls, and then with the outputs that the customer must be told."""
        calls = _gold_calls(task)
        if task["outputs"]:  # a transfer would end the episode before they are told
            calls = [c for c in calls if c.name != _TRANSFER] or [
                ToolCall("think", {"thought": ""})
            ]
        if "email" in task:
            calls.insert(0, ToolCall("find_user_id_by_email", {"email": task["email"]}))
        has_called = any(message.role == "tool" for message in messages)
        if calls and not has_called:
            return Message("assistant", tool_calls=tuple(calls))
        return Message("assistant", "; ".join(task["outputs"]) or "Goodbye")


def _gold_calls(task: Mapping[str, Any]) -> list[ToolCall]:
    return [ToolCall(action["name"], action["kwargs"]) for action in task["actions"]]


def _address(*parts: str) -> Record:
    return dict(
        zip(("address1", "address2", "city", "country", "state", "zip"), parts, strict=True)
    )
