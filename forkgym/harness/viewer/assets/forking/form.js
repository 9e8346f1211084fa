// The form that starts a branch at a turn.

const MOST_BRANCHES_AT_ONCE = 8;

class ForkForm {
  // `redraw` draws the panel. `started` gets a new branch's id, or null if there are several.
  constructor(redraw, started) {
    this.redraw = redraw;
    this.started = started;
    this.way = "type";
    this.model = new ModelFields(redraw);
    this.goesOn = new Map();  // by turn, whether the branch is to follow it, once that is chosen
    this.problem = null;
    this.isSending = false;
    this.isBeingEdited = false;
  }

  willGoOnFrom(turn) {
    this.goesOn.set(turn, true);
  }

  focus(panel, { quietly = false } = {}) {
    const first = panel.querySelector("form textarea.reply-text, form select");
    first?.focus({ preventScroll: quietly });
  }

  nodes(at, point, models) {
    const isAfter = !point.has_ended && (this.goesOn.get(at.turn) ?? point.is_leaf);
    const key = JSON.stringify([at, isAfter]);
    const draft = ReplyDraft.at(key, isAfter ? null : point.reply);
    const send = (event) => {
      event.preventDefault();
      this.send({ ...at, after: isAfter }, draft, key);
    };
    const onkeydown = (event) => {
      const isChord = event.key === "Enter" && (event.ctrlKey || event.metaKey);
      if (isChord) event.currentTarget.requestSubmit();
    };
    const oninput = () => {
      this.isBeingEdited = true;
    };
    const tools = isAfter ? point.next_tools : point.tools;
    const isTyped = this.way === "type";
    const action = isTyped ? "Play this reply" : "Sample";
    return [
      this.choices(at, point, isAfter),
      el("form", { onsubmit: send, onkeydown, oninput, "aria-label": "Fork" },
        isTyped ? draft.nodes(tools, this.redraw) : this.model.nodes(models, point.temperature),
        el("div", { class: "controls" },
          el("button", { class: "primary" }, action),
          el("small", {}, "or ", el("kbd", {}, "Ctrl"), " ", el("kbd", {}, "Enter")),
          isTyped && !isAfter && draft.resetButton(this.redraw)),
        el("p", { class: "bad", role: "alert" }, this.problem?.key === key && this.problem.text)),
    ];
  }

  // Where the branch starts, and who replies.
  choices(at, point, isAfter) {
    const noun = point.is_summary ? "summary" : "turn";
    const places = { instead: `In place of ${noun} ${point.number}` };
    if (!point.has_ended) places.after = "After it";
    const choosePlace = (place) => {
      this.goesOn.set(at.turn, place === "after");
      this.redraw();
    };
    const chooseWay = (way) => {
      this.way = way;
      this.problem = null;
      this.redraw();
    };
    return el("div", { class: "controls" },
      choice(places, isAfter ? "after" : "instead", choosePlace),
      choice({ type: "Type a reply", sample: "Let a model go on" }, this.way, chooseWay));
  }

  async send(where, draft, key) {
    if (this.isSending) return;
    this.isSending = true;
    this.problem = null;
    const isTyped = this.way === "type";
    const count = isTyped ? 1 : this.model.count;
    try {
      const body = isTyped ? { reply: draft.reply } : { model: this.model.choice() };
      let answer;
      for (let sent = 0; sent < count; sent++) {
        answer = await postAction("fork", { ...where, ...body });
      }
      this.isBeingEdited = false;
      this.started(count === 1 ? answer.branch : null);
    } catch (error) {
      this.problem = { key, text: error.message };
    }
    this.isSending = false;
    this.redraw();
  }
}

// A control under its label.
function forkField(label, control, attributes = {}) {
  return el("label", { class: "fork-field", ...attributes }, el("small", {}, label), control);
}

// Who samples a branch. It is kept in memory alone, since a key could be pasted into it.
class ModelFields {
  constructor(redraw) {
    this.redraw = redraw;
    this.values = { backend: "openai", count: "1" };
    this.source = null;  // "folder", "endpoint", or "run:" and the name of one of the run's models
  }

  get count() {
    return Number(this.values.count);
  }

  // The model as forking/settings.py takes it.
  choice() {
    const text = (name) => this.values[name]?.trim() || null;
    const temperature = Number(this.values.temperature ?? this.usual.temperature);
    const source = this.source ?? this.usual.source;
    if (source === "folder") return { source, name: text("folder"), temperature };
    if (source !== "endpoint") {
      return { source: "run", name: source.slice("run:".length), temperature };
    }
    const address = { backend: this.values.backend, base_url: text("base_url") };
    return { source, name: text("name"), temperature, ...address, api_key_env: text("variable") };
  }

  nodes(models, temperature) {
    const sources = [
      ...models.map(([name, label]) => [`run:${name}`, label]),
      ["folder", "Another model or folder"],
      ["endpoint", "An endpoint"],
    ];
    this.usual = { source: sources[0][0], temperature };
    const source = this.source ?? this.usual.source;
    // No other checkpoint must take the place of a chosen one unseen.
    if (!sources.some(([value]) => value === source)) sources.push([source, "(deleted since)"]);
    const chooseSource = (value) => {
      this.source = value;
      this.redraw();
    };
    const asTemperature = { type: "number", min: 0, step: "any", required: true };
    const asCount = { type: "number", min: 1, max: MOST_BRANCHES_AT_ONCE, required: true };
    return el("div", { class: "fork-fields", key: "model" },
      forkField("Model", this.select(sources, source, chooseSource), { class: "fork-field wide" }),
      source === "folder" &&
        this.input("folder", "Folder, run or Hugging Face id", { required: true }),
      source === "endpoint" && this.endpointFields(),
      this.input("temperature", "Temperature", asTemperature, temperature),
      this.input("count", "Branches", asCount));
  }

  endpointFields() {
    const apis = [
      ["openai", "Chat completions"],
      ["responses", "Responses"],
      ["anthropic", "Anthropic"],
    ];
    const chooseApi = (value) => {
      this.values.backend = value;
    };
    return [
      forkField("API", this.select(apis, this.values.backend, chooseApi), { key: "api" }),
      this.input("base_url", "Address, unless it is the API's maker", {
        placeholder: "http://localhost:8000/v1",
      }),
      this.input("name", "Model's name", { required: true }),
      this.input("variable", "Variable that holds the key", { placeholder: "MY_KEY" }),
    ];
  }

  select(options, chosen, choose) {
    const option = ([value, label]) =>
      el("option", { value, key: value, selected: value === chosen }, label);
    const onchange = (event) => choose(event.currentTarget.value);
    return el("select", { onchange }, options.map(option));
  }

  input(name, label, attributes, usual = "") {
    const oninput = (event) => {
      this.values[name] = event.currentTarget.value;
    };
    const value = this.values[name] ?? usual;
    const control = el("input", { value, oninput, spellcheck: "false", ...attributes });
    const width = attributes.type === "number" ? "narrow" : "wide";
    return forkField(label, control, { key: name, class: `fork-field ${width}` });
  }
}
