// Each model's miss account, for a fleet that has several.

import { accountMeter, causes } from './causes.js';
import { name } from './dom.js';
import { compact, percent } from './format.js';
import { swatch } from './marks.js';
import { Table } from './table.js';

const root = document.getElementById('models');

function largestCause(account) {
  const { key, label } = causes.filter(({ key }) => key !== 'hit').reduce((a, b) => (account[b.key] > account[a.key] ? b : a));
  return account[key] > 0 ? [swatch(key), ` ${label}, ${percent(account[key] / account.prompt_tokens)}`] : '–';
}

const table = new Table(root, 10, (account) => [
  name(account.model),
  compact(account.prompt_tokens),
  accountMeter(account),
  largestCause(account),
  percent(account.larger_cache?.find(({ factor }) => factor === 4)?.hit_rate),
]);

export function showModels({ misses }) {
  root.hidden = misses.models.length < 2;
  table.show(misses.models.toSorted((a, b) => b.prompt_tokens - a.prompt_tokens));
}
