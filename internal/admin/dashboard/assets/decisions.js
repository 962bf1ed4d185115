// The latest requests: where each went, and why.

import { choose, html, name, onButton, sentence } from './dom.js';
import { clock, milliseconds, plural, whole } from './format.js';
import { bar, outcomeBadge } from './marks.js';
import { findRequest } from './search.js';
import { Table } from './table.js';

const root = document.getElementById('decisions');
const choices = root.querySelector('.segments');
const emptyMessages = { decisions: 'No request has ended yet.', troubled: 'No request has failed, been refused or been retried.' };

let lists;
let chosen = 'decisions';

function halves({ worker, prefill_worker: prefiller }) {
  if (!prefiller) return worker ? name(worker) : '–';
  const half = (role, id) => html('div', { class: 'half' }, html('span', { class: 'role' }, role), ' ', name(id));
  return [half('Prefill', prefiller), half('Decode', worker)];
}

function cached({ prompt_tokens: prompt, predicted_tokens: predicted, cached_tokens: reported, fetched_tokens: asked = 0, transfer_tokens: moved }) {
  if (!prompt) return '–';
  const tokens = reported ?? predicted;
  const fetched = Math.max(Math.min(tokens, predicted) - (predicted - asked), 0);
  return [
    bar(['hit', Math.min(tokens / prompt, 1)]),
    html('small', {}, reported === undefined && 'Expected ', `${whole(tokens)} of ${whole(prompt)}`),
    asked > 0 && html('small', {}, `${whole(fetched)} fetched`),
    moved > 0 && html('small', {}, `${whole(moved)} transferred`),
  ];
}

const table = new Table(root, 8, (decision) => [
  html('button', { type: 'button', class: 'link', value: decision.id, title: `Show request ${decision.id}` }, clock(decision.at_ms)),
  halves(decision),
  [sentence(decision.why), decision.problem && decision.problem !== decision.why && html('small', {}, sentence(decision.problem))],
  cached(decision),
  milliseconds(decision.ttft_ms),
  [
    outcomeBadge(decision),
    decision.retries > 0 && html('small', {}, `Sent ${decision.retries + 1} times`),
    decision.migrations > 0 && html('small', {}, plural(decision.migrations, 'migration')),
  ],
]);

const draw = () => table.show(lists[chosen], emptyMessages[chosen]);

onButton(choices, (button) => {
  chosen = button.value;
  choose(choices, chosen);
  table.rewind();
  draw();
});

onButton(root.querySelector('tbody'), (button) => findRequest(button.value));

export function showDecisions({ decisions }) {
  lists = decisions;
  draw();
}
