"""Say what forkgym finds in a model's chat template and config, without loading its weights."""

from collections.abc import Iterator

from forkgym.agents.rendering.renderer import Renderer, load_tokenizer
from forkgym.agents.settings import Chat
from forkgym.core.errors import UsageError, require
from forkgym.core.messages import ToolCall
from forkgym.envs.check.report import Finding

_EXAMPLE = ToolCall("weather", {"city": "Oslo", "days": 2})


def model_findings(model: str, chat: Chat) -> Iterator[Finding]:
    """Yield the findings on a model's id or folder. One fails where training would be refused."""
    require("train", "Checking a model", "torch", "transformers", "peft")
    load_tokenizer(model)  # a model that cannot be found is bad input, and no finding
    try:
        renderer = Renderer.load(model, chat)
    except UsageError as error:
        yield Finding("template", "failed", str(error))
    else:
        yield from _template_findings(renderer)
    yield from _architecture_findings(model)


def _template_findings(renderer: Renderer) -> Iterator[Finding]:
    template = renderer.template
    example = f"{template.syntax.name}, as in {template.syntax.write(_EXAMPLE)!r}"
    if template.refusal:
        yield Finding("calls", "failed", template.refusal)
    elif template.native:
        several = "" if template.dialect.shows_two_calls else ", one to a reply"
        yield Finding("calls", "ok", f"the template's own{several}: {example}")
    else:
        yield Finding("calls", "note", f"not the template's, so the prompt asks for {example}")

    layout = template.layout
    is_opened = renderer.opens_thought(template.probe())
    opener = ", which the prompt opens" if is_opened else ""
    yield Finding("reasoning", "ok", f"between {layout.opening!r} and {layout.closing!r}{opener}")

    ends = ", ".join(repr(renderer.decode([id])) for id in renderer.stop_ids)
    if ends:
        yield Finding("turns", "ok", f"end with {ends}")
    else:
        yield Finding("turns", "failed", "no token ends a turn, so every reply would be cut off")

    if renderer.appends:
        yield Finding("context", "ok", "each turn is appended to the tokens before it")
    else:
        text = "some turns are rendered whole, which starts a new sample if the past changes"
        yield Finding("context", "note", text)


def _architecture_findings(model: str) -> Iterator[Finding]:
    from forkgym.engine.model_report import report_on

    report = report_on(model)
    if report.refusal:
        yield Finding("training", "failed", report.refusal)
        return
    kind = f"{report.architecture} with {report.parameters / 1e6:,.0f}M parameters"
    if report.is_multimodal:
        kind += ", trained as a text model"
    yield Finding("training", "ok", f"{kind}; LoRA on {', '.join(report.adapted_layers)}")
    if report.packs:
        yield Finding("packing", "ok", "tokens that episodes share are computed once")
    elif report.packs is None:
        yield Finding("packing", "skipped", "only a run with the weights can tell")
    else:
        text = f"shared tokens are computed apart, since {report.packing_obstacle}"
        yield Finding("packing", "note", text)
