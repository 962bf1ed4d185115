// The faults that the router has found, with their cures.

import { html, name, onButton, render } from './dom.js';
import { whole } from './format.js';
import { badge } from './marks.js';

const root = document.getElementById('diagnosis');
const mostNames = 6;
const firstFindings = 3; // More would push the charts off the screen.

let latest;
let expanded = false;

function subjects({ workers, model }) {
  const names = [model, ...(workers ?? [])].filter(Boolean);
  return html('p', { class: 'subjects' },
    names.slice(0, mostNames).map(name),
    names.length > mostNames && `and ${whole(names.length - mostNames)} more`);
}

const card = (finding) =>
  html('article', { class: 'finding', 'data-kind': finding.kind },
    html('div', {},
      html('h2', {}, badge('warning', 'Fault'), ' ', name(finding.problem)),
      html('p', {}, name(finding.cure)),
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
function summary({ workers, misses, findings }) {
  if (!workers.some((worker) => worker.state === 'ready')) return [badge('bad', 'No worker is ready'), 'The table of workers says why.'];
  if (findings.length > 0) return undefined;
  if (misses.prompt_tokens === 0) return [badge('busy', 'Waiting for traffic'), 'Some faults show only once requests have been served.'];
  return [badge('good', 'No cache faults found'), 'Events, prefix caching, tokenizers and prompts are checked as traffic flows.'];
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
