// The miss account of the chosen time window.

import { causes } from './causes.js';
import { Chart } from './chart.js';
import { html, render } from './dom.js';
import { compact, percent, share, span, wholePercent } from './format.js';
import { swatch } from './marks.js';

const root = document.getElementById('account');
const chart = new Chart(root.querySelector('.chart'), {
  title: 'Shares of prompt tokens', stacked: true, top: 1, format: percent, tick: wholePercent, empty: 'No prompts',
  series: causes.map(({ key, label }) => ({ key, label, value: ({ tokens }) => share(tokens[key], tokens.prompt_tokens) })),
});

const part = (tokens, key, words) =>
  tokens[key] > 0 && html('small', { 'data-part': key }, `Includes ${percent(share(tokens[key], tokens.prompt_tokens))} ${words}`);

export function showAccount({ activity }) {
  const { tokens, seconds } = activity.total;
  render(root.querySelector('.note'), `${compact(tokens.prompt_tokens)} prompt tokens in the last ${span(seconds)}`);
  render(root.querySelector('.causes'), causes.map(({ key, label, meaning, within = [] }) =>
    html('li', { 'data-cause': key },
      swatch(key),
      html('span', {}, label, html('small', {}, meaning), part(tokens, ...within)),
      html('b', {}, percent(share(tokens[key], tokens.prompt_tokens))))));
  chart.show(activity);
}
