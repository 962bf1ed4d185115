// The latest requests: where each went, and why.

import { choose, html, name, onButton } from './dom.js';
import { clock, milliseconds, plural, whole } from './format.js';
import { badge, bar } from './marks.js';
import { Table } from './table.js';

const root = document.getElementById('decisions');
const choices = root.querySelector('.segments');
const emptyMessages = { decisions: 'No request has ended yet.', troubled: 'No request has failed, been refused or been retried.' };

let lists;
let chosen = 'decisions';

function cached({ prompt_tokens: prompt, predicted_tokens: predicted, cached_tokens: reported, fetched_tokens: asked = 0 }) {
  if (!prompt) return '–';
  const tokens = reported ?? predicted;
  const fetched = Math.max(Math.min(tokens, predicted) - (predicted - asked), 0);
  return [
    bar(['hit', Math.min(tokens / prompt, 1)]),
    html('small', {}, reported === undefined && 'Expected ', `${whole(tokens)} of ${whole(prompt)}`),
    asked > 0 && html('small', {}, `${whole(fetched)} fetched`),
  ];
}

function outcome({ outcome, status }) {
  if (outcome === 'served') return badge('good', 'Served');
  if (outcome === 'failed') return badge('bad', `Failed, ${status}`);
  if (outcome === 'refused') return badge('warning', 'Refused');
  return badge('busy', status === 499 ? 'Client left' : `Status ${status}`);
}

const table = new Table(root, 8, (decision) => [
  html('time', { title: `Request ${decision.id}` }, clock(decision.at_ms)),
  decision.worker ? name(decision.worker) : '–',
  decision.why,
  cached(decision),
  milliseconds(decision.ttft_ms),
  [
    outcome(decision),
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

export function showDecisions({ decisions }) {
  lists = decisions;
  draw();
}
