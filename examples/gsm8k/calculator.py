"""GSM8K word problems (Cobbe et al., 2021) with a calculator.

The tasks are GSM8K's own rows: a `question`, and an `answer` that ends in `#### NUMBER`.
"""

import ast
import operator
import re
from fractions import Fraction

import forkgym
from forkgym import Message, ToolCall

OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
NUMBER = re.compile(r"(?<![\w.])-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])-?\.\d+")


@forkgym.register("demo/Calculator-v0")
class Calculator(forkgym.ToolEnv):
    """Solve the problem with the calculator, then reply with the number alone."""

    worked_examples = (
        Message("user", "A box holds 6 eggs. Mia buys 4 boxes and uses 5 eggs. How many are left?"),
        Message("assistant", tool_calls=(ToolCall("calculate", {"expression": "6 * 4 - 5"}),)),
        Message("tool", "19", name="calculate"),
        Message("assistant", "19"),
    )

    def start(self, task: forkgym.Task) -> str:
        self.expected = Fraction(task["answer"].rpartition("####")[2].strip().replace(",", ""))
        self.calculated = False
        return task["question"]

    @forkgym.tool
    def calculate(self, expression: str) -> str:
        """Evaluate arithmetic with + - * / and parentheses."""
        if len(expression) > 200:
            raise ValueError("the expression is too long")
        value = evaluate(ast.parse(expression.strip(), mode="eval").body)
        # A small model is hardly ever right at first, and needs something to learn from.
        if not self.calculated:
            self.calculated = True
            self.reward(0.1, name="used_calculator")
        return str(value) if value.denominator == 1 else f"{float(value):.10g}"

    def score(self, answer: str) -> float:
        # Exactly one number, or listing many would be a winning strategy.
        numbers = {Fraction(text.replace(",", "")) for text in NUMBER.findall(answer[:2000])}
        return float(numbers == {self.expected} and len(answer) <= 2000)


def evaluate(node: ast.expr) -> Fraction:
    """Walks the syntax tree, so nothing that the model writes is ever run as code."""
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            return Fraction(str(number))
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -evaluate(operand)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in OPERATORS:
            return Fraction(OPERATORS[type(op)](evaluate(left), evaluate(right)))
    raise ValueError("use only numbers, + - * / // % and parentheses")
