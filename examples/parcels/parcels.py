"""Four tools, nested arguments and an oracle, which the default recipe uses as its guide.

forkgym train --env examples/parcels/parcels.py:Parcels --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import json
import random
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import BaseModel

import forkgym
from forkgym import Message, ToolCall

CUSTOMERS = ["Ada", "Boris", "Chen", "Dara", "Emil", "Farah", "Goran", "Hana", "Ivo", "Jude"]
STREETS = ["Mill Lane", "High Street", "Park Road", "Bay Walk", "Elm Row", "Kings Way"]
CITIES = ["Leeds", "Porto", "Graz", "Lyon", "Turku", "Ghent", "Basel", "Cork"]
REQUESTS = {
    "cancel": ["Cancel the order of {}.", "{} no longer wants the order."],
    "standard": ["Ship the order of {}.", "Send {} the order. There is no hurry."],
    "express": ["Ship the order of {} by express.", "Send {} the order. It is urgent."],
}


class Address(BaseModel):
    street: str
    city: str


class Delivery(BaseModel):
    to: Address
    express: bool


@forkgym.register("demo/Parcels-v0")
class Parcels(forkgym.ToolEnv):
    """Ship or cancel a customer's order, as you are asked."""

    max_turns = 5

    def load_tasks(self) -> Iterator[dict[str, Any]]:
        for index in range(400):
            rng = random.Random(index)
            customer, kind = rng.choice(CUSTOMERS), rng.choice(list(REQUESTS))
            yield {
                "question": rng.choice(REQUESTS[kind]).format(customer),
                "customer": customer,
                "kind": kind,
                "order": f"{rng.choice('ABCDE')}{rng.randint(100, 999)}",
                "street": f"{rng.randint(1, 99)} {rng.choice(STREETS)}",
                "city": rng.choice(CITIES),
            }

    def start(self, task: forkgym.Task) -> str:
        self.done = ""
        return task["question"]

    @forkgym.tool
    def order_of(self, customer: str) -> str:
        """The number of a customer's open order."""
        self._require("customer", customer)
        return self.task["order"]

    @forkgym.tool
    def address_of(self, customer: str) -> dict[str, str]:
        """Where a customer lives."""
        self._require("customer", customer)
        return {"street": self.task["street"], "city": self.task["city"]}

    @forkgym.tool
    def ship(self, order: str, delivery: Delivery) -> str:
        """Send an order on its way."""
        self._require("order", order)
        if delivery.to == Address(street=self.task["street"], city=self.task["city"]):
            self.done = "express" if delivery.express else "standard"
        self.finish("Shipped.")
        return "Shipped."

    @forkgym.tool
    def cancel(self, order: str) -> str:
        """Cancel an order."""
        self._require("order", order)
        self.done = "cancel"
        self.finish("Cancelled.")
        return "Cancelled."

    def score(self, answer: str) -> float:
        return float(self.done == self.task["kind"])

    def _require(self, field: str, value: str) -> None:
        if value != self.task[field]:
            raise LookupError(f"There is no {field} {value!r}.")

    @staticmethod
    def oracle(task: forkgym.Task, messages: Sequence[Message]) -> Message:
        results = {message.name: message.content for message in messages if message.role == "tool"}
        customer = {"customer": task["customer"]}
        if "order_of" not in results:
            call = ToolCall("order_of", customer)
        elif task["kind"] == "cancel":
            call = ToolCall("cancel", {"order": results["order_of"]})
        elif "address_of" not in results:
            call = ToolCall("address_of", customer)
        else:
            delivery = {"to": json.loads(results["address_of"])}
            delivery["express"] = task["kind"] == "express"
            call = ToolCall("ship", {"order": results["order_of"], "delivery": delivery})
        return Message("assistant", tool_calls=(call,))
