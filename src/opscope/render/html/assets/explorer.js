// The controls of the timeline and the flame graph: pointer, keyboard, search and details.

import { BoxSet } from "./boxes.js";
import { BoxCanvas, ROW_HEIGHT } from "./canvas.js";
import { button, counted, element, spellTime } from "./dom.js";

const ZOOM_STEP = 1.6;
const CLICK_SLOP = 4;
const LISTED_LAUNCHES = 4;

export class Explorer {
  constructor(card, views) {
    this.card = card;
    this.views = views;
    for (const part of ["viewport", "tooltip", "selection", "matches", "range", "notice"]) {
      this[part] = card.querySelector(`.${part}`);
    }
    this.canvas = card.querySelector("canvas");
    this.search = card.querySelector("input");
    this.open(0).then(() => this.listen());
  }

  async open(index) {
    this.set = await BoxSet.unpack(this.views[index]);
    this.view = new BoxCanvas(this.viewport, this.set);
    this.notice.hidden = !this.set.note;
    this.notice.textContent = this.set.note;
    const keys = this.set.usedCategories.map((category) => {
      const swatch = element("i");
      swatch.style.background = `var(--box-${category})`;
      return element("span", "", swatch, this.set.categories[category]);
    });
    this.card.querySelector(".legend").replaceChildren(...keys);
    this.select(null);
    this.find();
  }

  listen() {
    const on = (target, type, handler) => {
      target?.addEventListener(type, (event) => {
        handler.call(this, event);
        this.paint();
      });
    };
    on(this.card.querySelector("select"), "change", (e) => this.open(e.target.selectedIndex));
    on(this.viewport, "scroll", () => {});
    on(this.search, "input", this.find);
    on(this.search, "keydown", (e) => e.key === "Enter" && this.nextMatch(e.shiftKey ? -1 : 1));
    on(this.canvas, "wheel", this.turnWheel);
    on(this.canvas, "pointerdown", this.press);
    on(this.canvas, "pointerup", this.release);
    on(this.canvas, "dblclick", () => this.fit());
    on(this.canvas, "keydown", (event) => {
      if (event.ctrlKey || event.metaKey || event.altKey) return;
      if (this.obey(event.key.toLowerCase())) event.preventDefault();
    });
    for (const control of this.card.querySelectorAll("[data-key]")) {
      on(control, "click", () => this.obey(control.dataset.key));
    }
    this.canvas.addEventListener("pointermove", (event) => this.move(event));
    this.canvas.addEventListener("pointerleave", () => {
      this.tooltip.hidden = true;
    });
    new ResizeObserver(() => this.paint()).observe(this.viewport);
  }

  paint() {
    if (this.frame || !this.view) return;
    this.frame = requestAnimationFrame(() => {
      this.frame = null;
      if (!this.view.width) return;
      this.view.paint();
      this.range.textContent = `${spellTime(this.view.span)} of ${spellTime(this.set.extent)}`;
    });
  }

  /** Act on a key, and say whether it was one of ours. */
  obey(key) {
    const { view, set } = this;
    const chosen = view.selected === null ? -1 : this.middleOf(view.selected);
    const inView = chosen >= view.from && chosen <= view.from + view.span;
    const anchor = inView ? chosen : view.from + view.span / 2;
    const actions = {
      w: () => view.zoom(1 / ZOOM_STEP, anchor),
      s: () => view.zoom(ZOOM_STEP, anchor),
      a: () => view.show(view.from - view.span / 5, view.span),
      d: () => view.show(view.from + view.span / 5, view.span),
      0: () => view.show(0, set.extent),
      f: () => this.fit(),
      escape: () => this.select(null),
      arrowleft: () => this.step(-1, 0, anchor),
      arrowright: () => this.step(1, 0, anchor),
      arrowup: () => this.step(0, -1, anchor),
      arrowdown: () => this.step(0, 1, anchor),
    };
    const action = actions[{ "+": "w", "=": "w", "-": "s", enter: "f" }[key] ?? key];
    action?.();
    return Boolean(action);
  }

  middleOf(box) {
    return this.set.start[box] + this.set.duration[box] / 2;
  }

  step(along, down, time) {
    const { selected } = this.view;
    const row = this.set.rows[selected === null ? 0 : this.set.rowIndexOf(selected) + down];
    if (!row) return;
    const box = selected === null || down ? this.set.nearest(row, time).box : selected + along;
    if (this.set.rowOf(box) === row && box >= 0) this.goTo(box);
  }

  turnWheel(event) {
    event.preventDefault();
    const { view } = this;
    const pixels = event.deltaMode ? 30 : 1;
    if (event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
      const distance = (event.deltaX || event.deltaY) * pixels;
      view.show(view.from + (distance * view.span) / view.width, view.span);
    } else {
      // A pinch arrives as a slow wheel with the control key.
      const speed = event.ctrlKey ? 0.01 : 0.003;
      view.zoom(Math.exp(event.deltaY * pixels * speed), view.timeAt(event.offsetX));
    }
    this.tooltip.hidden = true;
  }

  press(event) {
    if (event.button) return;
    const { clientX: x, clientY: y } = event;
    this.drag = { x, y, from: this.view.from, top: this.viewport.scrollTop, moved: false };
    this.canvas.setPointerCapture(event.pointerId);
  }

  move(event) {
    const { view, drag } = this;
    if (!drag || !event.buttons) {
      this.hover(event);
      return;
    }
    const [across, down] = [event.clientX - drag.x, event.clientY - drag.y];
    drag.moved ||= Math.hypot(across, down) > CLICK_SLOP;
    if (!drag.moved) return;
    this.tooltip.hidden = true;
    view.show(drag.from - (across * view.span) / view.width, view.span);
    this.viewport.scrollTop = drag.top - down;
    this.paint();
  }

  release(event) {
    const clicked = this.drag && !this.drag.moved;
    this.drag = null;
    if (!clicked) return;
    const { track, box = null } = this.view.hit(event.offsetX, event.offsetY);
    if (track) {
      track.closed = !track.closed;
      this.view.arrange();
      return;
    }
    this.select(box);
    if (!this.set.isTimeline) this.fit();
  }

  hover(event) {
    const { track, box } = this.view.hit(event.offsetX, event.offsetY);
    const { tooltip } = this;
    this.canvas.style.cursor = track || box !== undefined ? "pointer" : "";
    tooltip.hidden = box === undefined;
    if (tooltip.hidden) return;
    tooltip.replaceChildren(element("b", "", this.set.label(box)), this.describe(box));
    const left = Math.min(event.clientX + 14, innerWidth - tooltip.offsetWidth - 20);
    const top = Math.min(event.clientY + 16, innerHeight - tooltip.offsetHeight - 8);
    Object.assign(tooltip.style, { left: `${left}px`, top: `${top}px` });
  }

  describe(box) {
    const { set } = this;
    const [start, duration] = [set.start[box], set.duration[box]];
    const facts = [
      spellTime(duration),
      set.isTimeline
        ? `at ${spellTime(start, start, start < 1e6 ? 10 : 1000)}`
        : `${((100 * duration) / set.extent).toFixed(1)}% of the whole`,
      set.categories[set.category[box]],
      set.details[set.detail[box]],
    ];
    return element("div", "facts", facts.filter(Boolean).join(" · "));
  }

  select(box) {
    const { set, view } = this;
    view.selected = box;
    if (box === null) {
      const hint = set.isTimeline
        ? "Click an event for its details. A kernel shows the operator that launched it."
        : "Click a box to zoom in on it. Its width is its time, and its callees are below it.";
      this.selection.replaceChildren(element("div", "facts", hint));
      return;
    }
    const launcher = set.launcher[box];
    view.links = launcher < 0 ? [...set.launchedBy(box)] : [launcher];
    const name = element("div", "name", set.names[set.name[box]]);
    this.selection.replaceChildren(name, this.describe(box));
    if (!view.links.length) return;
    const lead = launcher < 0 ? `Launched ${view.links.length}:` : "Launched by";
    const jumps = view.links.slice(0, LISTED_LAUNCHES).map((other) =>
      button("link", set.label(other), () => {
        this.goTo(other);
        this.fit([box, other]);
        this.canvas.focus();
      }),
    );
    this.selection.append(element("div", "launches", lead, ...jumps));
  }

  /** Select a box, and bring it into view without changing the scale. */
  goTo(box) {
    const { set, view, viewport } = this;
    this.select(box);
    const row = set.rowOf(box);
    row.track.closed = false;
    view.arrange();
    if (set.end(box) < view.from || set.start[box] > view.from + view.span) {
      view.show(this.middleOf(box) - view.span / 2, view.span);
    }
    const lowest = row.y + 2 * ROW_HEIGHT - viewport.clientHeight;
    viewport.scrollTop = Math.min(Math.max(viewport.scrollTop, lowest), row.y - 3 * ROW_HEIGHT);
    this.paint();
  }

  fit(boxes = [this.view.selected]) {
    if (boxes[0] === null) return;
    const from = Math.min(...boxes.map((box) => this.set.start[box]));
    const span = Math.max(...boxes.map((box) => this.set.end(box))) - from;
    const margin = this.set.isTimeline ? span / 4 : 0;
    this.view.show(from - margin, span + 2 * margin);
  }

  find() {
    const query = this.search.value.trim().toLowerCase();
    this.found = this.set.find(query);
    this.position = null;
    this.matches.textContent = query ? counted(this.found.length, "match", "matches") : "";
    this.paint();
  }

  nextMatch(direction) {
    const { length } = this.found;
    if (!length) return;
    this.position = ((this.position ?? (direction > 0 ? -1 : 0)) + direction + length) % length;
    this.goTo(this.found[this.position]);
    this.fit();
    this.matches.textContent = `${this.position + 1} of ${counted(length, "match", "matches")}`;
  }
}
