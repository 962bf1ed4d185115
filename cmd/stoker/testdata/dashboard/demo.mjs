// The dashboard of `stoker demo`, as a new user meets it.

import assert from 'node:assert/strict';
import { test } from 'node:test';
import { checkEveryForm, freePorts, open, shows, state, stoker, text, texts } from './rig.mjs';

const demo = await stoker(['demo', ...freePorts], /The dashboard is at (?<url>\S+)\n/);
const page = await open(demo.url);
await state(page, 'live');

const number = (shown) => Number.parseFloat(shown.replaceAll(',', ''));
const servedCount = async () => number(await text(page, '#rate .legend li:first-child b'));

async function chooseWindow(name) {
  await page.getByRole('button', { name }).click();
  await page.getByRole('button', { name, pressed: true }).waitFor();
}

function near(shown, want, error) {
  assert.ok(Math.abs(number(shown) - want) <= error * 1.001, `the page shows ${shown}, and the JSON gives ${want}`);
}

test('traffic goes on after the comparison', async () => {
  const comparison = 144;
  await page.waitForFunction((least) => Number(document.querySelector('#rate .legend b').textContent.replaceAll(',', '')) > least, comparison + 10);
});

test('the figures agree with the JSON', async () => {
  // The page is given one moment's replies, however often it asks.
  const replies = await Promise.all(['activity?window=1h', 'workers', 'misses', 'decisions'].map(async (path) => {
    const json = await (await fetch(demo.url + path)).json();
    await page.route((url) => url.href === demo.url + path, (route) => route.fulfill({ json }));
    return json;
  }));
  await chooseWindow('1 hour');
  const [{ total, queued }, { workers }, misses, { decisions }] = replies;

  assert.equal(await servedCount(), total.served);
  assert.equal(total.failed + total.client_errors, 0);
  near(await text(page, '#rate strong'), total.requests / total.seconds, 0.05);
  const median = await text(page, '#ttft strong');
  const unit = median.endsWith(' ms') ? 1 : 1000;
  near(median, total.ttft_ms.p50 / unit, (0.005 * total.ttft_ms.p50) / unit);
  near(await text(page, '#hits strong'), (100 * total.tokens.hit) / total.tokens.prompt_tokens, 0.05);
  near(await text(page, '#queue strong'), queued, 0);
  assert.ok(total.tokens.hit > 0 && total.tokens.prompt_tokens <= misses.prompt_tokens);
  for (const cause of ['hit', 'first_seen', 'evicted', 'elsewhere', 'mispredicted']) {
    near(await text(page, `[data-cause=${cause}] b`), (100 * total.tokens[cause]) / total.tokens.prompt_tokens, 0.05);
  }
  const rates = [misses.hit / misses.prompt_tokens, ...misses.larger_cache.map((size) => size.hit_rate)];
  const shownRates = await texts(page, '#larger li b');
  assert.equal(shownRates.length, 4);
  shownRates.forEach((shown, i) => near(shown, 100 * rates[i], 0.05));

  assert.equal(workers.length, 4);
  for (const worker of workers) {
    const cells = await page.locator('#workers tr', { hasText: worker.id }).locator('td').allTextContents();
    const account = misses.workers.find(({ id }) => id === worker.id);
    assert.match(cells[1], /^Ready/);
    near(cells[2], worker.in_flight, 0);
    const onDevice = (worker.indexed_blocks - (worker.host_blocks ?? 0)) * worker.block_size;
    near(/Device ([\d.]+)K/.exec(cells[3])[1], onDevice / 1000, 0.5);
    near(cells[4], (100 * account.hit) / account.prompt_tokens, 0.05);
  }
  assert.deepEqual(await texts(page, '#decisions td:nth-child(3)'), decisions.slice(0, 8).map(({ why }) => why));
});

test('a paused page keeps its figures when the window changes', async () => {
  await page.getByRole('button', { name: 'Pause' }).click();
  await state(page, 'paused');
  await page.unrouteAll();
  const held = await text(page, '#panels');
  await chooseWindow('24 hours');
  await shows(page, '#held', /cover the 1 hour up to .* Resume to see 24 hours/);
  assert.equal(await text(page, '#panels'), held);
  await Promise.all([page.waitForRequest('**/activity?window=24h'), page.getByRole('button', { name: 'Resume' }).click()]);
  await state(page, 'live');
  assert.ok(await page.locator('#held').isHidden());
  await chooseWindow('1 hour');
});

test('the window and the history survive a reload', async () => {
  const before = await servedCount();
  await page.reload();
  await state(page, 'live');
  assert.equal(await text(page, '#windows [aria-pressed=true]'), '1 hour');
  assert.ok((await servedCount()) >= before);
});

test('the charts fill', async () => {
  await chooseWindow('5 min');
  for (const series of ['#rate .served', '#ttft .p50', '#ttft .p99', '#hits .rate', '#account .hit', '#account .first_seen']) {
    const box = await page.locator(`${series}.series .area`).evaluate((area) => area.getBoundingClientRect().toJSON());
    assert.ok(box.width > 10 && box.height > 2, `${series} is ${box.width} by ${box.height}`);
  }
});

test('the keyboard and the pointer read a chart', async () => {
  const chart = page.getByRole('slider', { name: /Shares of prompt tokens/ });
  await chart.focus();
  await page.keyboard.press('Home');
  await page.keyboard.press('ArrowRight');
  assert.equal(await chart.getAttribute('aria-valuenow'), '1');
  await page.keyboard.press('End');
  assert.match(await chart.getAttribute('aria-valuetext'), /^\d\d:\d\d:\d\d: Hit .*, First seen /);
  await page.keyboard.press('Escape');
  await page.locator('#account .tip').waitFor({ state: 'hidden' });
  await chart.hover();
  await shows(page, '#account .tip', 'Evicted');
});

test('it fits and is accessible', () => checkEveryForm(page, 'demo'));

test('it raises no error and calls no other origin', () => assert.deepEqual(page.complaints, []));
