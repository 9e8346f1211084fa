// A reply that is being typed. It has the form of `TypedReply` in forking/typed.py.

class ReplyDraft {
  static all = new Map();

  // The draft for a point of a tree. A new one starts from the `stored` reply, if there is one.
  static at(key, stored) {
    if (!ReplyDraft.all.has(key)) ReplyDraft.all.set(key, new ReplyDraft(key, stored));
    return ReplyDraft.all.get(key);
  }

  constructor(key, stored) {
    this.key = key;
    this.stored = stored ?? { reasoning: "", text: "", calls: [] };
    this.reply = this.recalled() ?? structuredClone(this.stored);
    this.edition = 0;  // counts the changes that need new text boxes
  }

  // The tab's storage keeps a draft over a reload. Where that is full or forbidden, memory must do.
  remember() {
    try {
      sessionStorage.setItem(this.key, JSON.stringify(this.reply));
    } catch {
      return;
    }
  }

  recalled() {
    try {
      return JSON.parse(sessionStorage.getItem(this.key));
    } catch {
      return null;
    }
  }

  // Change which fields there are.
  reshape(change, redraw) {
    change();
    this.edition += 1;
    this.remember();
    redraw();
  }

  nodes(tools, redraw) {
    const { reply } = this;
    const reasoning = this.box(reply, "reasoning", { "aria-label": "Reasoning" });
    const hint = tools.length ? "Without a call, this is the final answer" : null;
    const text = this.box(reply, "text", { class: "reply-text", placeholder: hint });
    return el("div", { class: "typed-reply", key: `${this.key} ${this.edition}` },
      el("details", { open: Boolean(this.stored.reasoning || reply.reasoning) || null },
        el("summary", {}, "Reasoning"), reasoning),
      forkField("Text", text),
      reply.calls.map((call, place) => this.callFields(call, place, redraw)),
      tools.length > 0 && this.callAdder(tools, redraw));
  }

  // A text box that edits `holder[name]`.
  box(holder, name, attributes = {}) {
    const oninput = (event) => {
      holder[name] = event.currentTarget.value;
      this.remember();
    };
    const rows = Math.min(12, holder[name].split("\n").length);
    const usual = { rows, oninput, spellcheck: "false", dir: "auto" };
    return el("textarea", { ...usual, ...attributes }, holder[name]);
  }

  callFields(call, place, redraw) {
    const remove = (event) => {
      const form = event.currentTarget.form;
      this.reshape(() => this.reply.calls.splice(place, 1), redraw);
      form.querySelector(".reply-text").focus();
    };
    const field = (argument) => {
      const notes = [argument.is_json && "JSON", !argument.is_required && "optional"];
      const label = [argument.name, ...notes].filter(Boolean).join(" · ");
      return forkField(label, this.box(argument, "text"));
    };
    const label = `Remove the call of ${call.name}`;
    return el("div", { class: "typed-call", role: "group", "aria-label": `Call of ${call.name}` },
      el("div", { class: "controls" },
        el("code", {}, call.name),
        el("button", { type: "button", onclick: remove, "aria-label": label }, "Remove")),
      call.arguments.map(field));
  }

  callAdder(tools, redraw) {
    const add = (event) => {
      const form = event.currentTarget.form;
      const tool = tools[event.currentTarget.previousElementSibling.selectedIndex];
      this.reshape(() => this.reply.calls.push(structuredClone(tool)), redraw);
      [...form.querySelectorAll(".typed-call")].at(-1).querySelector("textarea")?.focus();
    };
    return el("div", { class: "controls" },
      el("select", { "aria-label": "Tool" }, tools.map((tool) => el("option", {}, tool.name))),
      el("button", { type: "button", onclick: add }, "Add a call"));
  }

  resetButton(redraw) {
    const reset = () => {
      this.reply = structuredClone(this.stored);
    };
    const onclick = () => this.reshape(reset, redraw);
    return el("button", { type: "button", class: "last", onclick }, "Back to the stored reply");
  }
}
