// Small pictures that stand beside text. The text always says the same, so screen readers skip them.

import { html, svg } from './dom.js';

/** A sample of a series' colour and texture. */
export const swatch = (key) =>
  svg('svg', { class: `swatch ${key}`, viewBox: '0 0 14 14', 'aria-hidden': 'true' },
    svg('rect', { class: 'area', width: 14, height: 14, rx: 3 }),
    svg('path', { class: 'line', d: 'M0,7H14' }));

/** A bar of parts, each [key, its share of the whole length]. */
export function bar(...parts) {
  let start = 0;
  const rects = parts.filter(([, share]) => share > 0).map(([key, share]) => {
    const x = `${(100 * start).toFixed(2)}%`;
    start += share;
    return svg('rect', { class: `area ${key}`, x, width: `${(100 * share).toFixed(2)}%`, height: '100%' });
  });
  return svg('svg', { class: 'bar', 'aria-hidden': 'true' }, rects);
}

/** A word with a sign, whose shape and colour both give the tone: good, busy, warning or bad. */
export const badge = (tone, text) => html('span', { class: `badge ${tone}` }, text);

/** The badge for how a request ended, or how far it has come. */
export function outcomeBadge({ outcome, status, stage }) {
  if (outcome === 'running') return badge('busy', `Running: ${stage}`);
  if (outcome === 'served') return badge('good', 'Served');
  if (outcome === 'failed') return badge('bad', `Failed, ${status}`);
  if (outcome === 'refused') return badge('warning', 'Refused');
  return badge('busy', status === 499 ? 'Client left' : `Status ${status}`);
}
