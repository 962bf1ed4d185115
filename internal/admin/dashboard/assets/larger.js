// The hit rates that larger caches would have had.

import { hitRate } from './causes.js';
import { html, render } from './dom.js';
import { percent, wholePercent } from './format.js';
import { bar } from './marks.js';

const root = document.getElementById('larger');
const leastWorthwhileGain = 0.0095; // What rounds to one point.

function verdict(now, sizes) {
  if (now === undefined) return 'There is no estimate until requests have been served.';
  if (sizes.length === 0) return 'There is no estimate yet.';
  const best = Math.max(...sizes.map((size) => size.hit_rate)) - now;
  if (best < leastWorthwhileGain) return 'More cache would add under one point of hit rate on the traffic so far.';
  // The smallest size that gets most of what there is to get.
  const { factor, hit_rate: rate } = sizes.find((size) => size.hit_rate - now >= 0.75 * best);
  return [
    html('b', {}, `${factor}× the cache would save ${wholePercent((rate - now) / (1 - now))} of the tokens now computed.`),
    ' ', html('code', {}, 'stoker store'), ' adds host memory and disk to an engine’s cache.',
  ];
}

export function showLargerCache({ misses }) {
  const now = hitRate(misses);
  const sizes = now === undefined ? [] : misses.larger_cache ?? [];
  const row = (label, rate, gain) =>
    html('li', {},
      html('span', {}, label),
      bar(['hit', Math.min(now, rate)], ['evicted', gain]),
      html('b', {}, percent(rate)),
      html('small', {}, gain !== undefined && `+${(100 * gain).toFixed(1)}`));
  render(root.querySelector('.sizes'), row('Now', now), sizes.map(({ factor, hit_rate: rate }) => row(`${factor}×`, rate, Math.max(rate - now, 0))));
  render(root.querySelector('.verdict'), verdict(now, sizes));
}
