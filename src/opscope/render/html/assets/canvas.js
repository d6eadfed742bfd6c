// Painting boxes. The work depends on the pixels in view, not on how many boxes there are.

import { bisect } from "./boxes.js";
import { spellTime, themeColour } from "./dom.js";

export const ROW_HEIGHT = 18;
const HEADING_HEIGHT = 24;
const AXIS_HEIGHT = 22;
const NARROWEST_LABEL = 26;
const NARROWEST_VIEW_NS = 50;
const MOST_LINKS = 200;

export class BoxCanvas {
  constructor(viewport, set) {
    this.viewport = viewport;
    this.canvas = viewport.querySelector("canvas");
    this.context = this.canvas.getContext("2d");
    this.set = set;
    this.from = 0;
    this.span = set.extent;
    this.selected = null;
    this.links = [];
    this.arrange();
  }

  /** Give each heading and each row of an open track its distance from the top. */
  arrange() {
    let y = this.set.isTimeline ? AXIS_HEIGHT : 4;
    let previous = null;
    for (const row of this.set.rows) {
      if (row.track !== previous && this.set.isTimeline) {
        row.track.y = y + (previous ? 6 : 0);
        y = row.track.y + HEADING_HEIGHT;
      }
      previous = row.track;
      row.y = row.track.closed ? null : y;
      if (!row.track.closed) y += ROW_HEIGHT;
    }
    this.viewport.querySelector(".spacer").style.height = `${y + 8}px`;
  }

  get width() {
    return this.viewport.clientWidth;
  }

  timeAt(x) {
    return this.from + (x / this.width) * this.span;
  }

  show(from, span) {
    this.span = Math.min(Math.max(span, NARROWEST_VIEW_NS), this.set.extent);
    this.from = Math.min(Math.max(from, 0), this.set.extent - this.span);
  }

  zoom(factor, anchor) {
    const span = Math.max(this.span * factor, NARROWEST_VIEW_NS);
    this.show(anchor - ((anchor - this.from) * span) / this.span, span);
  }

  /** The track heading or the box at a point of the canvas. */
  hit(x, canvasY) {
    if (this.set.isTimeline && canvasY < AXIS_HEIGHT) return {};
    const y = canvasY + this.viewport.scrollTop;
    const track = this.set.tracks.find((t) => y >= t.y && y < t.y + HEADING_HEIGHT);
    if (track) return { track };
    const row = this.set.rows.find((r) => r.y !== null && y >= r.y && y < r.y + ROW_HEIGHT);
    const near = row && this.set.nearest(row, this.timeAt(x));
    return near && near.distance <= (3 * this.span) / this.width ? { box: near.box } : {};
  }

  paint() {
    const { canvas, context, set, width } = this;
    const height = this.viewport.clientHeight;
    canvas.width = width * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    canvas.style.height = `${height}px`;
    canvas.style.marginBottom = `${-height}px`;
    context.scale(devicePixelRatio, devicePixelRatio);
    context.textBaseline = "middle";
    context.font = `11px ${getComputedStyle(canvas).fontFamily}`;
    this.colours = set.categories.map((_, index) => themeColour(`box-${index}`));
    this.ink = themeColour("box-text");
    this.scale = width / this.span;
    const top = this.viewport.scrollTop;
    context.save();
    context.translate(0, -top);
    for (const row of set.rows) {
      if (row.y === null || row.y + ROW_HEIGHT < top || row.y > top + height) continue;
      context.globalAlpha = row.found ? 0.22 : 1;
      this.paintRow(row.boxes, row.y);
      context.globalAlpha = 1;
      if (row.found) this.paintRow(row.found, row.y);
    }
    if (set.isTimeline) this.paintHeadings();
    this.paintSelection();
    context.restore();
    if (set.isTimeline) this.paintAxis();
  }

  edges(box) {
    const left = Math.max((this.set.start[box] - this.from) * this.scale, -2);
    const right = Math.min((this.set.end(box) - this.from) * this.scale, this.width + 2);
    return [left, right];
  }

  paintRow(boxes, y) {
    const { context, set, width } = this;
    let painted = this.from;
    let at = 0;
    for (;;) {
      // Skip every box that ends within the pixels already painted.
      at = bisect(at, boxes.length, (next) => set.end(boxes[next]) >= painted);
      if (at === boxes.length) return;
      const box = boxes[at++];
      const [left, right] = this.edges(box);
      if (left > width) return;
      const size = right - left;
      context.fillStyle = this.colours[set.category[box]];
      // Whole pixels, since a blurred sliver would look like another colour.
      const pixels = Math.max(Math.round(right) - Math.round(left) - (size > 3 ? 1 : 0), 1);
      context.fillRect(Math.round(left), y, pixels, ROW_HEIGHT - 1);
      if (size > NARROWEST_LABEL) this.paintLabel(set.label(box), Math.max(left, 0), right, y);
      painted = this.from + Math.max(right, Math.round(left) + 0.5) / this.scale;
    }
  }

  paintLabel(label, left, right, y) {
    const { context } = this;
    const room = right - left - 8;
    let text = label;
    if (context.measureText(label).width > room) {
      const fitting = bisect(1, label.length, (length) => {
        return context.measureText(`${label.slice(0, length)}…`).width > room;
      });
      text = `${label.slice(0, fitting - 1)}…`;
    }
    context.fillStyle = this.ink;
    context.fillText(text, left + 4, y + ROW_HEIGHT / 2);
  }

  paintHeadings() {
    const { context } = this;
    const [band, ink] = [themeColour("page"), themeColour("text")];
    for (const track of this.set.tracks) {
      context.fillStyle = band;
      context.fillRect(0, track.y, this.width, HEADING_HEIGHT - 3);
      context.fillStyle = ink;
      context.fillText(`${track.closed ? "▸" : "▾"} ${track.name}`, 8, track.y + 11);
    }
  }

  paintSelection() {
    if (this.selected === null) return;
    const { context, set } = this;
    context.strokeStyle = themeColour("text");
    const outline = (box, lineWidth) => {
      const { y, track } = set.rowOf(box);
      const [left, right] = this.edges(box);
      context.lineWidth = lineWidth;
      if (y !== null && right >= left) {
        context.strokeRect(left, y, Math.max(right - left, 1), ROW_HEIGHT - 1);
      }
      const x = (Math.max(set.start[box], this.from - this.span) - this.from) * this.scale;
      return [Math.min(x, 2 * this.width), (y ?? track.y) + ROW_HEIGHT / 2];
    };
    const origin = outline(this.selected, 2);
    for (const box of this.links.slice(0, MOST_LINKS)) {
      const end = outline(box, 1);
      context.beginPath();
      context.moveTo(...origin);
      context.lineTo(...end);
      context.stroke();
    }
  }

  paintAxis() {
    const { context } = this;
    context.fillStyle = themeColour("card");
    context.fillRect(0, 0, this.width, AXIS_HEIGHT);
    context.fillStyle = themeColour("muted");
    const least = 110 / this.scale;
    const power = 10 ** Math.floor(Math.log10(least));
    const step = power * [1, 2, 5, 10].find((factor) => factor * power >= least);
    const last = this.from + this.span;
    for (let tick = Math.ceil(this.from / step); tick * step < last; tick++) {
      const x = Math.round((tick * step - this.from) * this.scale);
      context.fillRect(x, 6, 1, AXIS_HEIGHT - 6);
      context.fillText(spellTime(tick * step, last, step), x + 5, 12);
    }
  }
}
