// Keeps the page up to date, and says when it is not.

import { showAccount } from './account.js';
import { fetchState, setToken, TokenNeeded } from './api.js';
import { showDecisions } from './decisions.js';
import { showDiagnosis } from './diagnosis.js';
import { choose, onButton, render } from './dom.js';
import { clock, plural, span, whole } from './format.js';
import { showLargerCache } from './larger.js';
import { showModels } from './models.js';
import { showFound } from './search.js';
import { showVitals } from './vitals.js';
import { showWorkers } from './workers.js';

const refreshMS = 2000;
const panels = [showAbout, showFound, showDiagnosis, showVitals, showAccount, showLargerCache, showModels, showWorkers, showDecisions];
const labels = { live: 'Live', paused: 'Paused', lost: 'Disconnected', locked: 'Token needed' };
const byID = (id) => document.getElementById(id);

let paused = false;
let timer;
let fetching;
let shownAt; // When the figures on the page were fetched.
let shownWindow;

function showAbout({ activity, workers }) {
  const ready = workers.filter((worker) => worker.state === 'ready' && !worker.silent).length;
  render(byID('about'), `${whole(ready)} of ${plural(workers.length, 'worker')} ready · ${activity.policy} policy · up ${span(activity.uptime_seconds)}`);
}

function setState(state) {
  document.body.dataset.state = state;
  render(byID('connection'), labels[state]);
  byID('outage').hidden = state !== 'lost';
  byID('held').hidden = true;
  if (state === 'lost' || state === 'locked') render(byID('about'), state === 'lost' && 'The state of the workers is unknown');
  byID('unlock').hidden = state !== 'locked';
  byID('panels').hidden = state === 'locked' || !shownAt;
}

/** Returns the time window that the address names, or the first. */
function chosenWindow() {
  const windows = [...byID('windows').children].map((button) => button.value);
  return windows.find((value) => `#${value}` === location.hash) ?? windows[0];
}

function stop() {
  clearTimeout(timer);
  fetching?.abort();
}

async function refresh() {
  stop();
  fetching = new AbortController();
  const { signal } = fetching;
  const [{ value: state, reason: error }] = await Promise.allSettled([fetchState(chosenWindow(), signal)]);
  if (signal.aborted) return;

  if (error instanceof TokenNeeded) {
    setState('locked');
    render(byID('token-problem'), error.message);
    byID('token').focus();
    return;
  }
  if (!paused && !document.hidden) timer = setTimeout(refresh, refreshMS);
  if (error) {
    setState('lost');
    render(byID('outage'), error.message, shownAt && ` The figures below are from ${clock(shownAt)}.`, !paused && ' Trying again.');
    return;
  }
  [shownAt, shownWindow] = [Date.now(), chosenWindow()];
  setState(paused ? 'paused' : 'live');
  choose(byID('windows'), chosenWindow());
  for (const show of panels) show(state);
}

/** Fetches the chosen window. A paused page keeps its figures, and says that they are of another. */
function changeWindow() {
  if (!paused || !shownAt) return refresh();
  const label = (value) => byID('windows').querySelector(`[value="${value}"]`).textContent;
  choose(byID('windows'), chosenWindow());
  byID('held').hidden = chosenWindow() === shownWindow;
  render(byID('held'), `These figures are held, and cover the ${label(shownWindow)} up to ${clock(shownAt)}. Resume to see ${label(chosenWindow())}.`);
}

onButton(byID('windows'), (button) => location.replace(`#${button.value}`));
addEventListener('hashchange', changeWindow);

byID('pause').addEventListener('click', () => {
  paused = !paused;
  render(byID('pause'), paused ? 'Resume' : 'Pause');
  if (paused && document.body.dataset.state === 'live') {
    stop();
    setState('paused');
  } else {
    refresh();
  }
});

byID('unlock').addEventListener('submit', (event) => {
  event.preventDefault();
  setToken(byID('token').value.trim());
  byID('token').value = '';
  refresh();
});

// A tab in the background asks the router for nothing.
document.addEventListener('visibilitychange', () => {
  if (!document.hidden && !paused) refresh();
});

refresh();
