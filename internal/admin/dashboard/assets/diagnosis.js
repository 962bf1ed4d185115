// The faults that the router has found, with their cures.

import { html, name, onButton, render, sentence } from './dom.js';
import { plural, whole } from './format.js';
import { badge } from './marks.js';

const root = document.getElementById('diagnosis');
const mostNames = 6;
const firstFindings = 3; // More would push the charts off the screen.
// These cost requests now, and the others only time.
const grave = new Map([['model_down', 'Outage'], ['alias_absent', 'Outage'], ['overloaded', 'Overload'], ['requests_refused', 'Refusing']]);

let latest;
let expanded = false;

function subjects({ workers, model }) {
  const names = [model, ...(workers ?? [])].filter(Boolean);
  return html('p', { class: 'subjects' },
    names.slice(0, mostNames).map(name),
    names.length > mostNames && `and ${whole(names.length - mostNames)} more`);
}

const card = (finding) =>
  html('article', { class: grave.has(finding.kind) ? 'finding grave' : 'finding', 'data-kind': finding.kind },
    html('div', {},
      html('h2', {}, grave.has(finding.kind) ? badge('bad', grave.get(finding.kind)) : badge('warning', 'Fault'), ' ', sentence(finding.problem)),
      html('p', {}, sentence(finding.cure)),
      finding.flag && html('div', { class: 'flag' },
        html('code', {}, finding.flag),
        html('button', { type: 'button', 'aria-live': 'polite' }, 'Copy'))),
    subjects(finding));

// Browsers lend the clipboard only to localhost and https. Elsewhere the flag is left selected.
async function copy(button) {
  const code = button.previousElementSibling;
  getSelection().selectAllChildren(code);
  try {
    await navigator.clipboard.writeText(code.textContent);
    render(button, 'Copied');
  } catch {
    render(button, 'Selected');
  }
}

onButton(root, (button) => {
  if (button.closest('.flag')) return copy(button);
  expanded = !expanded;
  showDiagnosis(latest);
  root.lastChild.focus();
});

/** Returns what there is to say besides the findings, if anything. */
function summary({ workers, misses, findings, asleep, activity }) {
  const count = (test) => workers.filter(test).length;
  const unwell = count(({ state, silent, cordoned }) => !cordoned && (silent || state === 'down' || state === 'ejected'));
  const unheard = count(({ state, problem }) => state === 'starting' && problem);
  const sleepers = asleep?.length > 0 && [name(asleep.slice(0, mostNames).join(', ')), asleep.length > mostNames && ' and others', ' will wake when a request comes.'];
  const none = count(({ state }) => state === 'ready') === 0;
  if (findings.some(({ kind }) => kind === 'model_down')) return undefined;
  if (none && (!asleep || unwell > 0)) return [badge('bad', 'No worker is ready'), 'The table of workers says why.'];
  if (findings.length > 0) return undefined;
  // A finding takes a few seconds to be raised.
  if (unwell > 0) return [badge('warning', `${plural(unwell, 'worker')} in trouble`), 'The table of workers says why.'];
  const [lost, all] = activity.points.slice(-2).reduce(([lost, all], point) => [lost + point.failed + point.refused, all + point.requests], [0, 0]);
  if (lost > all / 10) return [badge('warning', 'Requests were turned away or failed'), 'Recent decisions says why, under Failed or retried.'];
  if (unheard > 0) return [badge('busy', `${plural(unheard, 'worker')} not up yet`), 'The table of workers says why.'];
  if (none) return [badge('busy', workers.length > 0 ? 'No worker is ready yet' : 'Asleep'), html('span', {}, sleepers || 'A request will wake a worker.')];
  if (misses.prompt_tokens === 0) return [badge('busy', 'Waiting for traffic'), 'Some faults show only once requests have been served.'];
  return [badge('good', 'No faults found'), html('span', {}, sleepers || 'Workers, refusals, events, caches and tokenizers are checked as traffic flows.')];
}

export function showDiagnosis(state) {
  latest = state;
  const { findings } = state;
  const line = summary(state);
  render(root,
    line && html('p', { class: 'summary' }, line),
    findings.slice(0, expanded ? undefined : firstFindings).map(card),
    findings.length > firstFindings && html('button', { type: 'button' }, expanded ? 'Show fewer' : `Show all ${whole(findings.length)} faults`));
}
