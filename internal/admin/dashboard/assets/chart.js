// A chart of the router's history, which the pointer and the arrow keys can read.

import { html, render, svg } from './dom.js';
import { clock } from './format.js';
import { swatch } from './marks.js';
import { timeTicks, valueTicks } from './scale.js';

const margin = { top: 8, right: 6, bottom: 20, left: 46 };
const shortestSpanMS = 60_000;

export class Chart {
  #root; #options; #activity;
  #plot = svg('svg', { 'aria-hidden': 'true' });
  #tip = html('div', { class: 'tip', hidden: '' });
  #cursor; // The time being read, if any.
  #timeAt; // From a position in pixels.

  /**
   * Options: title; series, each {key, label, value(point)}, where key is the class that colours it and a value
   * may be undefined; format, and tick for the axis; stacked; top, a fixed end for the axis; wholeOnly; empty.
   */
  constructor(root, options) {
    this.#root = root;
    this.#options = options;
    root.append(this.#plot, this.#tip);
    // To a screen reader, reading along the time axis is moving a slider.
    Object.assign(root, { tabIndex: 0, role: 'slider', ariaLabel: `${options.title}, over time`, ariaValueMin: 0 });
    new ResizeObserver(() => this.#draw()).observe(root);
    for (const type of ['pointermove', 'pointerdown']) {
      root.addEventListener(type, (event) => this.#read(this.#timeAt(event.clientX - root.getBoundingClientRect().left)));
    }
    for (const type of ['pointerleave', 'blur']) root.addEventListener(type, () => this.#read(undefined));
    root.addEventListener('keydown', (event) => this.#onKey(event));
  }

  /** Draws a reply of GET /activity. */
  show(activity) {
    this.#activity = activity;
    this.#draw();
  }

  #read(time) {
    this.#cursor = time;
    this.#draw();
  }

  #onKey(event) {
    const { points } = this.#activity;
    const last = points.length - 1;
    const at = this.#nearest() ?? points.length;
    const to = { ArrowLeft: at - 1, ArrowRight: at + 1, PageDown: at - 10, PageUp: at + 10, Home: 0, End: last }[event.key];
    if (event.key === 'Escape') this.#read(undefined);
    if (to === undefined) return;
    event.preventDefault();
    this.#read(points[Math.min(Math.max(to, 0), last)]?.at_ms);
  }

  /** Returns the index of the point nearest the cursor, if there is one. */
  #nearest() {
    const distances = this.#activity.points.map((point) => Math.abs(point.at_ms - this.#cursor));
    const index = distances.indexOf(Math.min(...distances));
    return index < 0 ? undefined : index;
  }

  /** Returns each series with the bottom and top of each of its points. */
  #layers() {
    const { points } = this.#activity;
    const floors = points.map(() => 0);
    return this.#options.series.map((series) => ({
      ...series,
      marks: points.map((point, i) => {
        const value = series.value(point);
        if (value === undefined) return undefined;
        const mark = { time: point.at_ms, low: floors[i], high: floors[i] + value };
        if (this.#options.stacked) floors[i] = mark.high;
        return mark;
      }),
    }));
  }

  #draw() {
    const { clientWidth: width, clientHeight: height } = this.#root;
    if (!this.#activity || width === 0) return;
    const { points, window_seconds: windowSeconds } = this.#activity;
    const { format, tick = format, top, wholeOnly, empty } = this.#options;
    const layers = this.#layers();
    const highs = layers.flatMap((layer) => layer.marks.filter(Boolean).map((mark) => mark.high));
    const ticks = valueTicks(top ?? Math.max(0, ...highs), height > 150 ? 4 : top ? 2 : 3, wholeOnly);

    // A router younger than the window gets a shorter axis.
    const to = points.at(-1)?.at_ms ?? Date.now();
    const from = to - Math.min(windowSeconds * 1000, Math.max(to - (points[0]?.at_ms ?? to), shortestSpanMS));
    const [left, right, bottom] = [margin.left, width - margin.right, height - margin.bottom];
    const x = (time) => left + ((time - from) / (to - from)) * (right - left);
    const y = (value) => bottom - (value / ticks.at(-1)) * (bottom - margin.top);
    this.#timeAt = (position) => from + ((position - left) / (right - left)) * (to - from);
    const { times, step } = timeTicks(from, to, (right - left) / 75);

    const at = this.#nearest();
    const cursorX = at === undefined ? undefined : x(points[at].at_ms);
    render(
      this.#plot,
      svg('g', { class: 'axis' },
        ticks.map((value) => [
          svg('line', { x1: left, x2: right, y1: y(value), y2: y(value) }),
          highs.length > 0 && svg('text', { x: left - 7, y: y(value), class: 'value' }, tick(value)),
        ]),
        times.filter((time) => x(time) < width - 26).map((time) => svg('text', { x: x(time), y: height - 3 }, clock(time, step < 60_000)))),
      layers.map((layer) => drawLayer(layer, x, y)),
      highs.length === 0 && svg('text', { class: 'nothing', x: (left + right) / 2, y: bottom / 2 - 6 }, empty),
      at !== undefined && svg('line', { class: 'cursor', x1: cursorX, x2: cursorX, y1: margin.top, y2: bottom }),
    );
    this.#describe(at, cursorX < width / 2 ? 'tip right' : 'tip left');
  }

  /** Gives the values of the point being read, or else of the last, to the tip and to screen readers. */
  #describe(at, tipClass) {
    const { points } = this.#activity;
    const { series, format, empty } = this.#options;
    const index = at ?? Math.max(points.length - 1, 0);
    const point = points[index];
    const readings = point ? series.map((one) => ({ ...one, text: format(one.value(point)) })) : [];
    Object.assign(this.#root, {
      ariaValueMax: Math.max(points.length - 1, 0),
      ariaValueNow: index,
      ariaValueText: point ? `${clock(point.at_ms)}: ${readings.map(({ label, text }) => `${label} ${text}`).join(', ')}` : empty,
    });
    Object.assign(this.#tip, { hidden: at === undefined, className: tipClass });
    if (at === undefined) return;
    render(this.#tip, html('time', {}, clock(point.at_ms)), readings.map(({ key, label, text }) => html('p', {}, swatch(key), label, html('b', {}, text))));
  }
}

/** Draws a series as an area under a line, with gaps where it has no value. */
function drawLayer({ key, marks }, x, y) {
  const runs = [[]];
  for (const mark of marks) {
    if (mark) runs.at(-1).push(mark);
    else if (runs.at(-1).length > 0) runs.push([]);
  }
  const xy = (time, value, shift) => `${(x(time) + shift).toFixed(1)},${y(value).toFixed(1)}`;
  // A lone point is widened, so that it shows.
  const edge = (run, side) => run.flatMap((mark) => (run.length === 1 ? [-1.5, 1.5] : [0]).map((shift) => xy(mark.time, mark[side], shift)));
  const drawn = runs.filter((run) => run.length > 0);
  const area = drawn.map((run) => `M${[...edge(run, 'high'), ...edge(run, 'low').reverse()].join('L')}Z`).join('');
  const line = drawn.map((run) => `M${edge(run, 'high').join('L')}`).join('');
  return svg('g', { class: `series ${key}` }, svg('path', { class: 'area', d: area }), svg('path', { class: 'line', d: line }));
}
