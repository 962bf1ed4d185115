// Finds requests by their id, and follows those that still run.

import { fetchRequests } from './api.js';
import { html, name, onButton, render, sentence } from './dom.js';
import { clock, milliseconds, whole } from './format.js';
import { badge, outcomeBadge } from './marks.js';

const form = document.getElementById('search');
const box = form.querySelector('input');
const root = document.getElementById('found');
const tones = { served: 'good', running: 'busy', cancelled: 'busy', diverted: 'busy', rejected: 'warning' };

let sought = '';
let running = false;
let fetching;

const place = (worker, rank = 0) => [name(worker), html('span', { class: 'note' }, ` rank ${rank}`)];

function attempt({ number, worker, rank, prefill_worker: prefiller, prefill_rank: prefillRank, start_ms: start, duration_ms: took, outcome, problem }) {
  return html('li', {},
    html('span', { class: 'note' }, number),
    html('span', {}, badge(tones[outcome] ?? 'bad', outcome[0].toUpperCase() + outcome.slice(1))),
    html('div', {},
      html('b', {}, place(worker, rank)), prefiller && [', with the prompt on ', html('b', {}, place(prefiller, prefillRank))],
      problem && html('p', {}, sentence(problem)),
      html('small', {}, `Began after ${milliseconds(start)}, and ${outcome === 'running' ? 'has taken' : 'took'} ${milliseconds(took)}`)));
}

function request(d) {
  const cached = d.cached_tokens === undefined ? `${whole(d.predicted_tokens)} expected in the cache` : `${whole(d.cached_tokens)} cached`;
  const facts = Object.entries({
    Model: d.model, Alias: d.alias, Class: d.class, Key: d.key, Tenant: d.tenant, Route: d.route,
    Prompt: d.prompt_tokens > 0 && `${whole(d.prompt_tokens)} tokens, ${cached}`,
    'First token': d.ttft_ms && milliseconds(d.ttft_ms),
    Reply: d.output_tokens && `${whole(d.output_tokens)} tokens`,
    [d.stage ? 'So far' : 'In all']: milliseconds(d.duration_ms ?? 0),
  }).filter(([, value]) => value);
  const arrived = d.at_ms - (d.duration_ms ?? 0);
  return html('article', {},
    html('p', {}, outcomeBadge(d), ' ', html('b', {}, sentence(d.problem ?? '')), ' ',
      html('span', { class: 'note' }, `Arrived ${new Date(arrived).toLocaleDateString('en', { month: 'short', day: 'numeric' })}, ${clock(arrived)}`)),
    html('dl', {}, facts.map(([label, value]) => html('div', {}, html('dt', {}, label), html('dd', {}, name(value))))),
    d.why !== d.problem && html('p', {}, sentence(d.why)),
    d.attempts && html('ol', { 'aria-label': 'Attempts' }, d.attempts.map(attempt)));
}

function results({ decisions, more }) {
  if (decisions.length === 0) {
    return html('p', { class: 'note' }, 'This router has no such request running, nor among its last 100,000. If there are several routers, look on each.');
  }
  const count = `${more ? 'More than ' : ''}${whole(decisions.length)} requests have had this id. The newest come first.`;
  return [decisions.length > 1 && html('p', { class: 'note' }, count), decisions.map(request)];
}

async function look() {
  fetching?.abort();
  fetching = new AbortController();
  const { signal } = fetching;
  const [{ value: found, reason: error }] = await Promise.allSettled([fetchRequests(sought, signal)]);
  if (signal.aborted) return;
  running = found ? found.decisions.some(({ stage }) => stage) : running;
  root.hidden = false;
  render(root.querySelector('h2'), 'Request ', name(sought));
  render(root.querySelector('.results'), found ? results(found) : html('p', { class: 'note' }, error.message));
}

/** Shows the requests that have this id, or with an empty one closes the panel. */
export async function findRequest(id) {
  [sought, box.value, running] = [id, id, false];
  if (!id) {
    fetching?.abort();
    root.hidden = true;
    return;
  }
  await look();
  root.focus();
}

form.addEventListener('submit', (event) => {
  event.preventDefault();
  findRequest(box.value.trim());
});

onButton(root, () => {
  findRequest('');
  box.focus();
});

export function showFound() {
  if (running) look();
}
