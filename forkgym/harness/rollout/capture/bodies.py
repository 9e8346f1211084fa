"""The bodies of requests and responses, in what the three APIs have in common."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from forkgym.harness.rollout.capture.model_call import BadRequest

Json = dict[str, Any]
ResponseBody = Json | str
"""A JSON object, or the text of a stream of server-sent events."""
NonEmpty = Annotated[str, Field(min_length=1)]


class RequestBody(BaseModel):
    """A request's body. Fields that a subclass does not name have no effect."""

    model_config = ConfigDict(extra="allow")
    unsupported: ClassVar[tuple[str, ...]] = ()
    """The fields for which a request is refused."""

    model: str = "forkgym"
    stream: bool = False

    @classmethod
    def read(cls, body: bytes) -> Self:
        """Parse a request's body, or raise `BadRequest`."""
        try:
            data = json.loads(body, parse_constant=_no_constant)
            given = {name: value for name, value in data.items() if value is not None}
        except (ValueError, RecursionError, AttributeError):
            raise BadRequest("the body is no JSON object") from None
        for name in cls.unsupported:
            if given.get(name):
                raise BadRequest(f"{name} is not supported")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            problem = error.errors()[0]
            raise BadRequest(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None


@contextlib.contextmanager
def reading(place: str) -> Iterator[None]:
    """Turn an error in reading a part of a request into a `BadRequest` that names its place."""
    try:
        yield
    except KeyError as error:
        raise BadRequest(f"{place}: {error} is missing") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise BadRequest(f"{place}: {error}") from None


def named_events(events: Iterable[Json]) -> str:
    """Write server-sent events, each named after its `type`."""
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)


def _no_constant(name: str) -> None:
    raise ValueError(name)
