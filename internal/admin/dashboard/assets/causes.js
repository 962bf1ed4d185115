// What can become of a prompt token. The keys are the fields of GET /misses.
// A cause may have a further field within it, which is absent in a fleet that shares no cache.

import { html } from './dom.js';
import { percent, share } from './format.js';
import { bar } from './marks.js';

export const causes = [
  { key: 'hit', label: 'Hit', meaning: 'Found in the worker’s cache', within: ['fetched', 'from other stores'] },
  { key: 'evicted', label: 'Evicted', meaning: 'Seen before, and since dropped' },
  { key: 'elsewhere', label: 'Elsewhere', meaning: 'Cached on a worker that was not chosen', within: ['unfetched', 'that fetches missed'] },
  { key: 'mispredicted', label: 'Mispredicted', meaning: 'Expected on the worker, and not there' },
  { key: 'first_seen', label: 'First seen', meaning: 'New text, which no cache could hold' },
];

/** Returns the hit rate of an account, if there is one and it has tokens. */
export const hitRate = (account) => share(account?.hit, account?.prompt_tokens);

/** Shows an account's hit rate, beside a bar of all its causes. */
export function accountMeter(account) {
  const parts = causes.map(({ key, label }) => [key, share(account?.[key], account?.prompt_tokens), label]);
  const title = parts.map(([, part, label]) => `${label} ${percent(part)}`).join(', ');
  return html('div', { class: 'meter', title }, html('b', {}, percent(hitRate(account))), bar(...parts));
}
