// Runs before each page's own scripts. It reports the visible elements as page.py's nodes.
(() => {
  const CLICKS = new Set(["click", "mousedown", "mouseup", "pointerdown", "pointerup"]);
  const KEPT = /^(type|role|href|alt|title|placeholder|multiple|contenteditable|aria-.*)$/;
  const CHOSEN = /^(selected|active)(-|$)/;
  const [onFrame, later] = [requestAnimationFrame, setTimeout];
  const listening = new WeakSet();
  let elements = [];

  const listen = EventTarget.prototype.addEventListener;
  EventTarget.prototype.addEventListener = function (type, ...rest) {
    if (CLICKS.has(type) && this instanceof Element) listening.add(this);
    return listen.call(this, type, ...rest);
  };

  // Transitions run by the real clock, so what a page shows would depend on timing.
  const still = new CSSStyleSheet();
  still.replaceSync("*, ::before, ::after { transition: none !important; animation: none !important }");
  document.adoptedStyleSheets = [still];

  // jQuery lets a container listen on behalf of the elements that match a selector.
  function delegates() {
    const found = new Set();
    for (const holder of window.jQuery ? [document, ...document.querySelectorAll("*")] : []) {
      for (const [type, handlers] of Object.entries(jQuery._data(holder, "events") || {})) {
        for (const { selector } of CLICKS.has(type) ? handlers : []) {
          if (selector) jQuery(holder).find(selector).each((_, each) => void found.add(each));
        }
      }
    }
    return found;
  }

  function colour(css) {
    const [red, green, blue, alpha = 1] = css.match(/[\d.]+/g)?.map(Number) || [];
    if (blue === undefined || !alpha) return "";
    return "#" + [red, green, blue].map((part) => part.toString(16).padStart(2, "0")).join("");
  }

  function look(element, style) {
    if (element.matches("input, textarea, select")) return "";
    const drawn = `${style.content} ${style.backgroundImage} ${element.currentSrc || ""}`;
    const icon = element.className.match?.(/ui-icon-([\w-]+)/) ||
      drawn.match(/([\w-]+)\.(png|gif|svg|jpg)/);
    if (icon) return `icon ${icon[1]}`;
    const { width, height } = element.getBoundingClientRect();
    if (!width || !height) return "";
    if (element.matches("svg text")) return `${colour(style.fill)} ${style.fontSize}`;
    if (element.textContent.trim()) return "";
    if (element.matches("button")) return element.className;
    if (element.children.length) return "";
    if (element instanceof SVGElement) {
      return `${element.localName} ${colour(style.fill)} ${Math.round(width)}px`;
    }
    return element.localName === "canvas" ? "drawing" : colour(style.backgroundColor);
  }

  function isLegible(element, style) {
    const isFaded = element.checkVisibility() && !element.checkVisibility({ opacityProperty: true });
    return !isFaded && parseFloat(style.fontSize) > 0 && Boolean(colour(style.color));
  }

  function labelled(element) {
    const words = [];
    for (const label of element.labels || []) {
      const texts = document.createTreeWalker(label, NodeFilter.SHOW_TEXT);
      while (texts.nextNode()) {
        if (!element.contains(texts.currentNode)) words.push(texts.currentNode.data);
      }
    }
    return words.join("").trim().replace(/\s+/g, " ");
  }

  function attributesOf(element) {
    const kept = [...element.attributes].filter(({ name }) => KEPT.test(name));
    const attributes = Object.fromEntries(kept.map(({ name, value }) => [name, value]));
    if (element.matches("input, textarea")) attributes.value = element.value;
    if (element.isContentEditable) attributes.value = element.innerText.trim();
    else delete attributes.contenteditable;
    const { checked, readOnly } = element;
    // Pages without ARIA mark a choice by a class, which gives it a border or a colour.
    const selected = element.selected || [...element.classList].some((name) => CHOSEN.test(name));
    const states = { checked, selected, readonly: readOnly, disabled: element.matches(":disabled") };
    for (const [name, isOn] of Object.entries(states)) if (isOn) attributes[name] = "";
    return attributes;
  }

  function scrolled(element, style) {
    const room = element.scrollHeight - element.clientHeight;
    const hasBar = /auto|scroll/.test(style.overflowY) && room > 1 && element.localName !== "select";
    return hasBar ? Math.min(100, Math.round((100 * element.scrollTop) / room)) : null;
  }

  function read(skipped) {
    const delegated = delegates();
    elements = [];

    function node(element, inLabel) {
      const style = getComputedStyle(element);
      if (style.display === "none" || element.matches("desc, defs, svg title")) return [];
      if (skipped && element.matches(skipped)) return [];
      // jQuery UI keeps messages for screen readers in a box of one pixel.
      if (style.clip === "rect(0px, 0px, 0px, 0px)") return [];
      const isField = element.matches("input, textarea, select, button");
      // A label's text is shown as the name of its field.
      const isName = !isField && (inLabel || Boolean(element.control?.checkVisibility()));
      const isSeen = style.visibility === "visible";
      const showsText = isSeen && !isName && isLegible(element, style);
      const children = [...element.childNodes].flatMap((child) => {
        if (child instanceof Element) return node(child, isName);
        return child instanceof Text && showsText ? [child.data] : [];
      });
      if (!isSeen) return children;
      const isRow = element.localName === "tr";
      return [{
        tag: element.localName,
        attributes: attributesOf(element),
        children,
        is_block: isRow || element.localName === "br" || !(
          /^(inline|table-cell|contents)/.test(style.display) || element instanceof SVGElement
        ),
        label: labelled(element),
        look: element.checkVisibility({ opacityProperty: true }) ? look(element, style) : "",
        listens: !isName && Boolean(
          listening.has(element) || delegated.has(element) || element.onclick || element.onmousedown
        ),
        scrolled: scrolled(element, style),
        handle: elements.push(element) - 1,
      }];
    }
    return JSON.stringify(node(document.body, false)[0]);
  }

  // Where a click lands on the element and on nothing that covers it, or why there is no such place.
  function aim(element) {
    if (!element.isConnected || !element.checkVisibility()) return "gone";
    if (element.matches(":disabled")) return "disabled";
    element.scrollIntoView({ block: "nearest", inline: "nearest" });
    const shares = [0.5, 0.25, 0.75, 0.1, 0.9, 0.02, 0.98];
    const box = element.getBoundingClientRect();
    const own = (hit) => !hit.closest("a, button, input, select, textarea") || hit === element ||
      element.matches("a, button, [role]");
    for (const fits of [own, () => true]) {
      for (const rect of element.getClientRects()) {
        for (const [across, down] of shares.flatMap((x) => shares.map((y) => [x, y]))) {
          const [x, y] = [rect.left + across * rect.width, rect.top + down * rect.height];
          const hit = document.elementFromPoint(x, y);
          if (hit && element.contains(hit) && fits(hit)) {
            return { x: x - box.left - element.clientLeft, y: y - box.top - element.clientTop };
          }
        }
      }
    }
    return "covered";
  }

  // Resolves once the page has been laid out and drawn.
  const frame = () => new Promise((resolve) => onFrame(() => later(resolve)));

  const find = (handle) => elements[handle];
  Object.defineProperty(window, "forkgym", { value: { read, look, aim, frame, find } });
})();
