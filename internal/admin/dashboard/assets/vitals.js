// The four headline figures, each over its chart.

import { hitRate } from './causes.js';
import { Chart } from './chart.js';
import { html, render } from './dom.js';
import { compact, milliseconds, percent, share, whole, wholePercent } from './format.js';
import { swatch } from './marks.js';

const outcomes = [['served', 'Served'], ['refused', 'Refused'], ['failed', 'Failed'], ['client_errors', 'Client errors']];
const quantiles = ['p50', 'p90', 'p99'];

// Each has a chart's options, and its figure and legend from the reply of GET /activity.
const vitals = {
  rate: {
    chart: {
      title: 'Requests a second', stacked: true, format: compact, empty: 'No requests',
      series: outcomes.map(([key, label]) => ({ key, label, value: (point) => point[key] / point.seconds })),
    },
    figure: ({ total }) => [compact(share(total.requests, total.seconds)), 'a second, on average'],
    legend: ({ total }) => outcomes.filter(([key]) => key === 'served' || total[key] > 0).map(([key, label]) => [key, label, whole(total[key])]),
  },
  ttft: {
    chart: {
      title: 'Time to first token', format: milliseconds, empty: 'No streamed replies',
      series: quantiles.map((key) => ({ key, label: key, value: (point) => point.ttft_ms?.[key] })).reverse(),
    },
    figure: ({ total }) => [milliseconds(total.ttft_ms?.p50), 'median'],
    legend: ({ total }) => quantiles.map((key) => [key, key, key !== 'p50' && milliseconds(total.ttft_ms?.[key])]),
  },
  hits: {
    chart: {
      title: 'Cache hit rate', top: 1, format: percent, tick: wholePercent, empty: 'No prompts',
      series: [{ key: 'rate', label: 'Hit rate', value: (point) => hitRate(point.tokens) }],
    },
    figure: ({ total }) => [percent(hitRate(total.tokens)), 'of prompt tokens'],
    legend: ({ total }) => [['rate', 'Hit', compact(total.tokens.hit)], [undefined, 'of', compact(total.tokens.prompt_tokens)]],
  },
  queue: {
    chart: {
      title: 'Requests waiting', wholeOnly: true, format: whole, tick: compact, empty: 'No history yet',
      series: [{ key: 'waiting', label: 'Most waiting', value: (point) => point.queue_peak }],
    },
    figure: ({ queued }) => [whole(queued), 'waiting now'],
    legend: ({ total, queued }) => [['waiting', 'Peak', whole(Math.max(total.queue_peak, queued))], [undefined, 'Had to wait', whole(total.waited)]],
  },
};

const cards = Object.entries(vitals).map(([id, vital]) => {
  const root = document.getElementById(id);
  return { ...vital, root, chart: new Chart(root.querySelector('.chart'), vital.chart) };
});

export function showVitals({ activity }) {
  for (const { root, chart, figure, legend } of cards) {
    const [value, meaning] = figure(activity);
    render(root.querySelector('.figure'), html('strong', {}, value), ' ', meaning);
    render(root.querySelector('.legend'), legend(activity).map(([key, label, text]) => html('li', {}, key && swatch(key), label, ' ', text && html('b', {}, text))));
    chart.show(activity);
  }
}
