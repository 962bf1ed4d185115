// The workers, filtered and ordered so that a large fleet's few troubled ones come first.

import { accountMeter, hitRate } from './causes.js';
import { html, name, onButton, render } from './dom.js';
import { compact, plural, whole } from './format.js';
import { badge, bar, swatch } from './marks.js';
import { Table } from './table.js';

const root = document.getElementById('workers');
const [states, search, order] = ['.segments', 'input', 'select'].map((selector) => root.querySelector(selector));
const tones = { ready: 'good', starting: 'busy', draining: 'busy' };
const roles = { prefill: 'Prefill', decode: 'Decode', both: 'Prefill and decode' };
// A row's state says these already.
const ownConditions = ['model_down', 'worker_down', 'worker_silent', 'worker_failing'];
const collator = new Intl.Collator('en', { numeric: true });

let workers = [];
let busiest = 0;
let chosenState = '';

const capital = (word) => word[0].toUpperCase() + word.slice(1);
const trouble = (worker) => (worker.state === 'ready' ? Number(Boolean(worker.faults.length || worker.silent || worker.recovering)) : worker.state in tones ? 2 : 3);

const orders = {
  trouble: (a, b) => trouble(b) - trouble(a),
  name: () => 0,
  load: (a, b) => b.in_flight - a.in_flight,
  hits: (a, b) => (hitRate(a.account) ?? 2) - (hitRate(b.account) ?? 2),
};

function identity({ id, models, engine, ranks, role, transfer_tokens_per_second: speed }) {
  const more = models.length > 1 && `and ${models.length - 1} more`;
  const facts = [models.length > 0 && name(models[0]), more, engine && `· ${engine}`, ranks > 1 && `· ${ranks} ranks`];
  return [
    html('b', {}, name(id)),
    role && [' ', html('span', { class: 'role' }, roles[role] ?? role)],
    html('small', {}, facts.filter(Boolean).map((fact) => [fact, ' '])),
    speed > 0 && html('small', {}, `Takes prompts at ${compact(speed)} tokens/s`),
  ];
}

/** Returns the tone and the word for a worker's state. A ready worker that does not serve well is not called just that. */
function condition({ state, problem, silent, faults }) {
  if (state !== 'ready') return [tones[state] ?? 'bad', capital(state)];
  if (silent || problem) return ['warning', 'Not answering'];
  return faults.includes('worker_failing') ? ['warning', 'Failing requests'] : ['good', 'Ready'];
}

function state(worker) {
  const { problem, faults, silent, recovering, cordoned, errors, retries, migrations, ejections } = worker;
  const remark = problem || (silent && 'A health check is overdue, so it may be frozen') || (recovering && 'Back, and taking load gradually') || (cordoned && 'Cordoned: it should leave soon');
  const others = faults.filter((kind) => !ownConditions.includes(kind)).length;
  const counts = [[errors, 'error'], [retries, 'retry', 'retries'], [migrations, 'migration'], [ejections, 'ejection']].filter(([n]) => n > 0);
  return [
    badge(...condition(worker)),
    others > 0 && [' ', badge('warning', plural(others, 'fault'))],
    remark && html('small', { class: 'reason' }, name(capital(remark))),
    counts.length > 0 && html('small', { class: 'setbacks' }, counts.map((count) => [html('span', {}, plural(...count)), ' '])),
  ];
}

function tiers(worker) {
  const { indexed_blocks: blocks, host_blocks: host = 0, disk_blocks: disk = 0, block_size: blockSize } = worker;
  if (!blockSize) return '–';
  const [onDevice, onHost, onDisk] = [blocks - host - disk, host, disk].map((n) => Math.max(n, 0) * blockSize);
  const capacity = (worker.cache_tokens ?? 0) * (worker.ranks ?? 1);
  const length = Math.max(capacity, onDevice) + onHost + onDisk;
  const tier = (key, text) => html('span', {}, swatch(key), ` ${text}`);
  return [
    bar(['device', onDevice / length], ['host', onHost / length], ['disk', onDisk / length]),
    html('small', { class: 'tiers' },
      tier('device', `${worker.index === 'events' ? 'Device' : 'Predicted'} ${compact(onDevice)}${capacity ? ` of ${compact(capacity)}` : ''}`),
      host > 0 && tier('host', `Host ${compact(onHost)}`),
      disk > 0 && tier('disk', `Disk ${compact(onDisk)}`)),
  ];
}

const table = new Table(root, 12, (worker) => [
  identity(worker),
  state(worker),
  html('div', { class: 'meter load' }, html('b', {}, whole(worker.in_flight)), bar(['served', worker.in_flight / Math.max(busiest, 8)])),
  tiers(worker),
  accountMeter(worker.account),
]);

function drawStates() {
  const counts = new Map();
  for (const { state } of workers) counts.set(state, (counts.get(state) ?? 0) + 1);
  if (!counts.has(chosenState)) chosenState = '';
  const button = (value, label, count) => html('button', { type: 'button', value, 'aria-pressed': value === chosenState }, `${label} ${whole(count)}`);
  render(states, button('', 'All', workers.length), [...counts].sort().map(([state, count]) => button(state, capital(state), count)));
}

function draw() {
  drawStates();
  const text = search.value.trim().toLowerCase();
  const matching = workers.filter((worker) =>
    (!chosenState || worker.state === chosenState) && [worker.id, roles[worker.role] ?? '', ...worker.models].some((name) => name.toLowerCase().includes(text)));
  matching.sort((a, b) => orders[order.value](a, b) || collator.compare(a.id, b.id));
  table.show(matching, workers.length > 0
    ? 'No worker matches.'
    : ['There are no workers. Name an engine with ', html('code', {}, '--worker HOST:PORT'), ', or start an agent beside one.']);
}

function refilter() {
  table.rewind();
  draw();
}

search.addEventListener('input', refilter);
order.addEventListener('change', refilter);
onButton(states, (button) => {
  chosenState = button.value;
  refilter();
});

export function showWorkers({ workers: listed, misses, findings }) {
  const accounts = new Map(misses.workers.map((account) => [account.id, account]));
  const faults = new Map();
  for (const { kind, workers } of findings) for (const id of workers ?? []) faults.set(id, [...(faults.get(id) ?? []), kind]);
  workers = listed.map((worker) => ({ ...worker, account: accounts.get(worker.id), faults: faults.get(worker.id) ?? [] }));
  busiest = Math.max(0, ...workers.map((worker) => worker.in_flight));
  draw();
}
