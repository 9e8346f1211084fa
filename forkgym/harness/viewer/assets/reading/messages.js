// Messages, calls, tools and named values, from the data of reading/messages.py.

const MOST_LINES_OF_A_REPLY = 150;

// A part that is closed until it is clicked.
function closedPart(summary, ...children) {
  return el("details", { class: "part" }, el("summary", {}, summary), children);
}

// Names and their rendered values, such as a call's arguments.
function namedValues(fields, isRaw, mostLines) {
  const row = ([name, nodes]) =>
    el("div", {},
      el("dt", { class: "said" }, legibleText(name)),
      el("dd", {}, saidText(nodes, isRaw, mostLines)));
  return el("dl", { class: "named-values" }, fields.map(row));
}

// A tool call with its arguments one by one, or as it was written if it could not be read.
function callCard(call, isRaw) {
  return el("div", { class: call.error ? "call failed" : "call" },
    el("b", { class: "said" }, legibleText(call.name || "(no name)")),
    call.error && el("p", { class: "bad said" }, "Unreadable: ", legibleText(call.error)),
    call.written && saidText([["pre", call.written]], true),
    call.arguments.length > 0 && namedValues(call.arguments, isRaw, MOST_LINES_OF_A_REPLY),
    call.change.length > 0 && !isRaw &&
      closedPart("the change, as a diff", saidText(call.change, false)));
}

// One message. Raw, a reply whose calls were written as text shows that text.
function messageCard(message, isRaw) {
  const title = message.role === "tool" ? `result of ${message.name || "a tool"}` : message.role;
  const mostLines = message.role === "assistant" ? MOST_LINES_OF_A_REPLY : undefined;
  const body = [];
  if (message.reasoning.length > 0) {
    const size = `${number(textOfNodes(message.reasoning).length)} characters`;
    body.push(closedPart(`reasoning, ${size}`, saidText(message.reasoning, isRaw, Infinity)));
  }
  if (isRaw && message.written) {
    body.push(saidText([message.written], true, mostLines));
  } else {
    if (message.content.length > 0) body.push(saidText(message.content, isRaw, mostLines));
    else if (message.calls.length === 0) body.push(el("i", { class: "faint" }, "empty"));
    body.push(message.calls.map((call) => callCard(call, isRaw)));
  }
  return el("div", { class: `message ${message.role}${message.is_error ? " failed" : ""}` },
    el("h4", {}, withVisibleSigns(title), message.is_error && el("b", { class: "bad" }, " error")),
    body);
}

// A tool's description and parameters.
function toolCard(tool, isRaw) {
  const parameter = ({ name, rules, description }) =>
    el("div", {},
      el("dt", { class: "said" }, legibleText(name)),
      el("dd", {},
        el("div", { class: "faint" }, legibleText(rules)),
        el("div", { class: "said as-text", dir: "auto" }, legibleText(description))));
  const parts = [
    saidText(tool.description, false),
    el("dl", { class: "named-values" }, tool.parameters.map(parameter)),
  ];
  return el("div", { class: "offered-tool" },
    el("b", { class: "said" }, legibleText(tool.name)),
    isRaw ? saidText(tool.schema, false) : parts);
}

// The tools on offer. `earlier` are those before a change, or null at an episode's start.
function toolsPart(tools, earlier, isRaw) {
  const names = (list) => withVisibleSigns(list.map((tool) => tool.name).join(", ")) || "none";
  let summary = `tools on offer: ${names(tools)}`;
  if (earlier) {
    const named = (list, tool) => list.find((other) => other.name === tool.name);
    const differs = (tool) => JSON.stringify(named(earlier, tool) ?? tool) !== JSON.stringify(tool);
    const changes = Object.entries({
      added: tools.filter((tool) => !named(earlier, tool)),
      removed: earlier.filter((tool) => !named(tools, tool)),
      altered: tools.filter(differs),
    }).filter(([, list]) => list.length > 0);
    const described = changes.map(([change, list]) => `${change} ${names(list)}`).join("; ");
    if (described) summary = `the tools change: ${described}`;
  }
  return closedPart(summary, tools.map((tool) => toolCard(tool, isRaw)));
}

// A turn's reply and what came of it, from the answer to the question `turn`.
function replyAndResults(answer, isRaw) {
  const names = withVisibleSigns(answer.details.map(([name]) => name).join(", "));
  return [
    answer.message && messageCard(answer.message, isRaw),
    answer.observation.map((message) => messageCard(message, isRaw)),
    answer.error.length > 0 &&
      el("div", { class: "message failed" },
        el("h4", { class: "bad" }, "error, so this episode has no score"),
        saidText(answer.error, isRaw)),
    answer.details.length > 0 &&
      closedPart(`details: ${names}`, namedValues(answer.details, isRaw)),
  ];
}
