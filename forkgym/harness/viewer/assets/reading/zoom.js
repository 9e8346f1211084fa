// The zoom of a tree's drawing, by buttons, keys and the wheel.

const ZOOM = { least: 0.02, most: 2, step: 1.25, leastWithLabels: 0.45 };
const SCROLLBAR_ROOM = 20;

class TreeZoom {
  constructor(drawing) {
    this.drawing = drawing;
    this.factor = 1;
    this.inAddress = undefined; // a factor, `fit`, or none
    drawing.canvas.addEventListener("wheel", (event) => this.wheeled(event), { passive: false });
  }

  // The buttons that zoom.
  buttons() {
    const button = (label, title, onclick) =>
      el("button", { title, "aria-label": title, onclick }, label);
    const isFitted = String(this.inAddress === "fit");
    return el("span", { class: "choice" },
      button("−", "Zoom out", () => this.by(1 / ZOOM.step)),
      button(`${Math.round(100 * this.factor)}%`, "Reset the zoom", () => this.write(null)),
      button("+", "Zoom in", () => this.by(ZOOM.step)),
      el("button", { "aria-pressed": isFitted, onclick: () => this.fit() }, "fit"));
  }

  // Takes the zoom from the address.
  follow(zoom) {
    this.inAddress = zoom;
    const { canvas, layout } = this.drawing;
    const { width, height } = layout;
    const named = Number(zoom) || 1;
    canvas.style.height = `${height * Math.max(1, named) + SCROLLBAR_ROOM}px`;
    const fitting = Math.min((canvas.clientWidth - 1) / width, (canvas.clientHeight - 1) / height);
    const before = this.factor;
    this.apply(zoom === "fit" ? Math.min(1, fitting) : named);
    if (this.factor !== before) this.drawing.showChosen();
  }

  // Scales the drawing, by a factor that is short enough for the address.
  apply(wanted) {
    const { frame, sheet, layout } = this.drawing;
    const allowed = Math.min(ZOOM.most, Math.max(ZOOM.least, wanted));
    this.factor = Math.floor(1000 * allowed + 1e-6) / 1000;
    frame.style.width = `${layout.width * this.factor}px`;
    frame.style.height = `${layout.height * this.factor}px`;
    sheet.style.transform = `scale(${this.factor})`;
    sheet.classList.toggle("far", this.factor < ZOOM.leastWithLabels);
  }

  // Writes a zoom to the address.
  write(zoom) {
    go({ zoom }, { replace: true });
  }

  // Zooms in or out, and keeps the chosen turn in sight.
  by(step) {
    this.apply(this.factor * step);
    this.drawing.showChosen();
    this.write(this.factor);
  }

  // Makes the whole tree fit, or goes back to full size.
  fit() {
    this.write(this.inAddress === "fit" ? null : "fit");
  }

  // With Ctrl, the wheel zooms around the pointer. The address follows when the wheel rests.
  wheeled(event) {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const { canvas, frame } = this.drawing;
    const corner = frame.getBoundingClientRect();
    const before = this.factor;
    this.apply(before * Math.exp(-event.deltaY / 400));
    const growth = this.factor / before - 1;
    canvas.scrollBy((event.clientX - corner.x) * growth, (event.clientY - corner.y) * growth);
    this.drawing.addBoxesInSight();
    clearTimeout(this.wheelTimer);
    this.wheelTimer = setTimeout(() => canvas.isConnected && this.write(this.factor), 150);
  }
}
