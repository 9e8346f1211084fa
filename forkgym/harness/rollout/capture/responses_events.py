"""A finished response of OpenAI's Responses API, as the events of a stream."""

from collections.abc import Iterator

from forkgym.harness.rollout.capture.bodies import Json

_Event = tuple[str, Json]
"""An event's type without its prefix `response.`, and its fields."""


def events(response: Json) -> Iterator[Json]:
    """Yield the events from which a client builds this response."""
    for number, (kind, fields) in enumerate(_response_events(response)):
        yield {"type": f"response.{kind}", "sequence_number": number} | fields


def _response_events(response: Json) -> Iterator[_Event]:
    unwritten: Json = {"status": "in_progress", "output": []}
    unwritten |= {"usage": None, "incomplete_details": None}
    yield "created", {"response": response | unwritten}
    yield "in_progress", {"response": response | unwritten}
    for index, item in enumerate(response["output"]):
        for kind, fields in _item_events(item):
            yield kind, fields | {"output_index": index}
    yield response["status"], {"response": response}


def _item_events(item: Json) -> Iterator[_Event]:
    place = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield "output_item.added", {"item": item | {"status": "in_progress", "arguments": ""}}
        yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
        yield "function_call_arguments.done", place | {"arguments": item["arguments"]}
    else:
        empty = item | {"status": "in_progress", "content": []}
        if "summary" in item:
            empty["summary"] = []
        yield "output_item.added", {"item": empty}
        for index, part in enumerate(item["content"]):
            yield from _part_events(part, place | {"content_index": index})
        for index, part in enumerate(item.get("summary", ())):
            yield from _part_events(part, place | {"summary_index": index})
    yield "output_item.done", {"item": item}


def _part_events(part: Json, place: Json) -> Iterator[_Event]:
    part_kind, text_kind = "content_part", part["type"]
    if part["type"] == "summary_text":
        part_kind, text_kind = "reasoning_summary_part", "reasoning_summary_text"
    logprobs: Json = {"logprobs": []} if part["type"] == "output_text" else {}
    yield f"{part_kind}.added", place | {"part": part | {"text": ""}}
    yield f"{text_kind}.delta", place | logprobs | {"delta": part["text"]}
    yield f"{text_kind}.done", place | logprobs | {"text": part["text"]}
    yield f"{part_kind}.done", place | {"part": part}
