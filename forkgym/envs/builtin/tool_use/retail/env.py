"""`forkgym/Retail-v0`: serve a customer of an online shop, by its policy."""

import ast
import contextlib
import copy
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from forkgym.core.errors import UsageError
from forkgym.core.messages import Message, ToolCall
from forkgym.core.rewards import Score
from forkgym.core.settings import checked_options
from forkgym.core.task import SOURCE, Task, digest
from forkgym.envs.builtin.tool_use.retail import files
from forkgym.envs.builtin.tool_use.retail.outputs import tells
from forkgym.envs.builtin.tool_use.retail.store import Record, Store
from forkgym.envs.data import fields
from forkgym.envs.registry import register
from forkgym.envs.tool import tool
from forkgym.envs.tool_env import ToolEnv
from forkgym.envs.wrappers.simulated_user import Player, User

OrderId = Annotated[str, Field(description="With its #, as in #W1234567.")]
Items = Annotated[list[str], Field(description="Item ids, not product ids. One for each unit.")]
_TRANSFER = "transfer_to_human_agents"
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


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
            return task | {SOURCE: self.domain.hash}  # so that a run notices another database

        return fields.convert(rows, read)

    async def start(self, task: Task) -> str:
        self.store = Store(self.domain)
        self.learned: dict[str, str] = {}
        """The result of each call, or "" if it failed, by a hash of the call and its result."""
        return await self.user.begin(task["instruction"], int(self.np_random.integers(2**31)))

    async def respond(self, message: Message) -> str | None:
        said = await self.user.answer(message.content, int(self.np_random.integers(2**31)))
        if said is None:
            self.finish()
        return said

    async def _invoke(self, call: ToolCall) -> tuple[str, bool]:
        text, failed = await super()._invoke(call)
        self.learned[digest(call.name, call.arguments, text)] = "" if failed else text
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
        return str(round(_value(ast.parse(expression.strip(), mode="eval").body), 2))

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
        """Succeed if the database is as the gold calls leave it, and the outputs were told."""
        gold = copy.copy(self)
        gold.store = Store(self.domain)
        for action in self.task["actions"]:
            if action["name"] != _TRANSFER:
                # Some gold calls are meant to be refused.
                with contextlib.suppress(LookupError, ValueError, SyntaxError):
                    getattr(gold, action["name"])(**action["kwargs"])
        is_right = self.store.changes() == gold.store.changes()
        said = [m.content for m in self.user.messages if m.role == "assistant"]
        # An agent that has used no tool can only have guessed.
        if self.task["actions"] and not self.learned:
            said = []
        heard = [m.content for m in self.user.messages if m.role == "user"]
        has_told = tells(said, self.task["outputs"], [*self.learned.values(), *heard])
        self.add_details(database_right=is_right, outputs_told=has_told)
        return {"success": is_right and has_told}

    def state_key(self) -> str:
        talk = [message.content for message in self.user.messages]
        return digest(self.task.fingerprint, self.store.changes(), sorted(self.learned), talk)

    @staticmethod
    def oracle(task: Mapping[str, Any], messages: Sequence[Message]) -> Message:
        """Reply with the gold calls, and then with the outputs that the customer must be told."""
        calls = [
            ToolCall(a["name"], a["kwargs"]) for a in task["actions"] if a["name"] != _TRANSFER
        ]
        has_called = any(message.role == "tool" for message in messages)
        if task["actions"] and not has_called:
            if not calls:  # the only action is a transfer, but `score` wants some tool to be used
                calls = [ToolCall("think", {"thought": ""})]
            return Message("assistant", tool_calls=tuple(calls))
        return Message("assistant", "; ".join(task["outputs"]) or "Goodbye")


def _address(*parts: str) -> Record:
    return dict(
        zip(("address1", "address2", "city", "country", "state", "zip"), parts, strict=True)
    )


def _value(node: ast.expr) -> float:
    """Evaluate an expression of numbers and + - * /, and refuse any other syntax."""
    match node:
        case ast.Constant(value=int() | float() as number):
            return float(number)
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as unary, operand=operand):
            return _value(operand) * (-1 if isinstance(unary, ast.USub) else 1)
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _OPERATORS:
            return float(_OPERATORS[type(sign)](_value(left), _value(right)))
    raise ValueError("use only numbers, + - * / and parentheses")
