// The dashboard of a router with a token, through a fleet's life: empty, faulty, large, gone and split.

import assert from 'node:assert/strict';
import { test } from 'node:test';
import { checkEveryForm, freePorts, open, shows, state, stoker, text, texts } from './rig.mjs';

const token = 'open-sesame-0123456789';
const hostileModel = `<img/src=x/onerror=alert(1)>"'&amp;\u202e${'W'.repeat(120)}`;
const hostileID = `</td><script>alert(2)</script>${'M'.repeat(120)}`;

const serve = (...args) => stoker(['serve', '--admin-token', token, ...args], /serving url=(?<url>\S+) admin=(?<admin>\S+) /);
const mock = (...args) => stoker(['mock', '--listen', '127.0.0.1:0', '--speedup', '0', ...args], /^(?<url>http\S+)\n/m);
const [router, plain, hostile] = await Promise.all([serve(...freePorts), mock(), mock('--model', hostileModel, '--no-events')]);
const page = await open(`${router.admin}/`);

const admin = (path, body) =>
  fetch(`${router.admin}/${path}`, { method: body ? 'POST' : 'GET', headers: { Authorization: `Bearer ${token}` }, body: JSON.stringify(body) });

async function complete(model, prompt, { url } = router) {
  const reply = await fetch(`${url}/v1/completions`, { method: 'POST', body: JSON.stringify({ model, prompt, max_tokens: 2, stream: true }) });
  await reply.text();
  return reply.status;
}

async function enterToken(value) {
  await page.getByLabel('Admin token').fill(value);
  await page.keyboard.press('Enter');
}

test('it asks for the token, and keeps it over a reload', async () => {
  await state(page, 'locked');
  assert.ok(await page.locator('#panels').isHidden());
  await enterToken('wröng ✗');
  await shows(page, '#token-problem', 'Paste the token alone');
  assert.doesNotMatch(await text(page, '#unlock'), /Authorization|Bearer/);
  await checkEveryForm(page, 'locked');
  await enterToken(token);
  await state(page, 'live');
  await page.reload();
  await state(page, 'live');
  assert.ok(!page.url().includes(token) && !(await page.content()).includes(token));
  // The browser itself reports each refusal.
  assert.deepEqual(page.complaints.splice(0).map((complaint) => complaint.includes('401')), [true, true]);
});

test('an empty router claims nothing', async () => {
  assert.match(await text(page, '#diagnosis'), /No worker is ready/);
  assert.match(await text(page, '#workers .empty'), /There are no workers/);
  assert.match(await text(page, '#decisions .empty'), /No request/);
  assert.deepEqual(await texts(page, ':is(#ttft, #hits) strong'), ['–', '–']);
  assert.doesNotMatch(await text(page, 'main'), /NaN|undefined|Infinity/);
  await checkEveryForm(page, 'empty');
});

test('names from engines and users stay text', async () => {
  for (const spec of [plain.url, `${hostile.url},id=${hostileID}`]) assert.equal((await admin('workers', { spec })).status, 201);
  await shows(page, '#workers .segments', 'Ready 2');
  for (const model of ['stoker-mock', hostileModel, 'stoker-mock', hostileModel]) assert.equal(await complete(model, 'confidential '.repeat(200)), 200);
  assert.equal(await complete('<b>no such model</b>', 'confidential'), 404);

  await shows(page, '#decisions', 'Status 404');
  for (const [panel, name] of [['workers', hostileID], ['workers', hostileModel], ['models', hostileModel], ['decisions', hostileID], ['diagnosis', hostileID]]) {
    await shows(page, `#${panel} bdi`, name);
  }
  assert.equal(await page.locator('main :is(img, script)').count(), 0);
  assert.doesNotMatch((await page.content()) + (await (await admin('decisions')).text()), /confidential|no such model/);
  // A request that is looked up shows even a name that only its client gave.
  for (const [row, name] of [[0, '<b>no such model</b>'], [1, hostileID]]) {
    await page.locator('#decisions tbody button').nth(row).click();
    await shows(page, '#found bdi', name);
    assert.equal(await page.locator('#found :is(img, script, dd b)').count(), 0);
  }
  await checkEveryForm(page, 'faulty');
  await page.getByRole('button', { name: 'Close' }).click();
});

test('a finding gives its cure, and its flag can be copied', async () => {
  const { findings } = await (await admin('diagnosis')).json();
  const { kind, cure, flag } = findings.find((finding) => finding.flag);
  const card = page.locator(`.finding[data-kind="${kind}"]`);
  assert.ok((await card.textContent()).includes(cure));
  await card.getByRole('button', { name: 'Copy' }).press('Enter');
  await card.getByRole('button', { name: 'Copied' }).waitFor();
  assert.equal(await page.evaluate(() => navigator.clipboard.readText()), flag);
});

test('many findings fold away', async () => {
  const [real] = (await (await admin('diagnosis')).json()).findings;
  await page.route('**/diagnosis', (route) => route.fulfill({ json: { findings: Array(5).fill(real) } }));
  const unfold = page.getByRole('button', { name: 'Show all 5 faults' });
  await unfold.waitFor();
  assert.equal(await page.locator('.finding').count(), 3);
  await unfold.press('Enter');
  assert.equal(await page.locator('.finding').count(), 5);
  assert.equal(await page.evaluate(() => document.activeElement.textContent), 'Show fewer');
  await page.unroute('**/diagnosis');
});

test('fetched tokens are shown where there are some', async () => {
  assert.doesNotMatch(await text(page, 'main'), /fetch/);
  // The router's own replies gain fetches on their way to the page.
  const activity = await (await admin('activity')).json();
  activity.total.tokens = { prompt_tokens: 1000, hit: 600, first_seen: 300, evicted: 0, elsewhere: 100, mispredicted: 0, fetched: 250, unfetched: 40 };
  const [real] = (await (await admin('decisions')).json()).decisions.filter(({ worker }) => worker);
  const fetching = { ...real, prompt_tokens: 4000, predicted_tokens: 3000, fetched_tokens: 2000, why: `Its store was asked to fetch from ${hostileID}.` };
  const decisions = [undefined, 2500, 500].map((cached) => ({ ...fetching, cached_tokens: cached }));
  await page.route('**/activity?*', (route) => route.fulfill({ json: activity }));
  await page.route('**/decisions', (route) => route.fulfill({ json: { decisions, troubled: [] } }));
  await shows(page, '[data-cause=hit] [data-part=fetched]', 'Includes 25.0% from other stores');
  await shows(page, '[data-cause=elsewhere] [data-part=unfetched]', 'Includes 4.0% that fetches missed');
  await shows(page, '#decisions', '1,500 fetched');
  assert.deepEqual(await texts(page, '#decisions td:nth-child(4) small:last-child'), ['2,000 fetched', '1,500 fetched', '0 fetched']);
  await checkEveryForm(page, 'fetching');
  await page.unroute('**/activity?*');
  await page.unroute('**/decisions');
});

test('a failed request is listed apart', async () => {
  await hostile.stop();
  const status = await complete(hostileModel, 'Hello');
  await page.getByRole('button', { name: 'Failed or retried' }).click();
  await shows(page, '#decisions', `Failed, ${status}`);
  assert.equal(await page.locator('#decisions tbody tr').count(), 1);
  await shows(page, '#rate .legend', 'Failed 1');
  await shows(page, '[data-kind=model_down] h2', hostileModel.replace('\u202e', '\ufffd'));
});

test('among 1,000 workers the troubled come first, and any can be found', async () => {
  // The router's own entry is multiplied on its way to the page.
  const [real] = (await (await admin('workers')).json()).workers.filter(({ id }) => id !== hostileID);
  const workers = Array.from({ length: 1000 }, (_, i) => ({ ...real, id: `gpu-${i}`, in_flight: i, state: i === 700 ? 'down' : 'ready' }));
  await page.route('**/workers', (route) => route.fulfill({ json: { workers } }));
  const names = () => texts(page, '#workers td:first-child b');

  await shows(page, '#workers .pager', '1–12 of 1,000');
  assert.deepEqual((await names()).slice(0, 4), ['gpu-700', 'gpu-0', 'gpu-1', 'gpu-2']);
  await page.locator('#workers').getByRole('button', { name: 'Next' }).press('Enter');
  assert.equal((await names())[0], 'gpu-11');
  await page.getByLabel('Order of workers').selectOption('load');
  assert.equal((await names())[0], 'gpu-999');
  await page.getByRole('button', { name: 'Down 1' }).press('Enter');
  assert.deepEqual(await names(), ['gpu-700']);
  await page.waitForResponse('**/workers');
  assert.equal(await page.evaluate(() => document.activeElement.textContent), 'Down 1');
  await page.getByRole('button', { name: 'All 1,000' }).click();
  await page.getByRole('searchbox', { name: 'Filter workers' }).fill('GPU-512');
  assert.deepEqual(await names(), ['gpu-512']);
  await page.unroute('**/workers');
});

test('it raises no error and calls no other origin', () => assert.deepEqual(page.complaints, []));

test('it says when the router has gone, and recovers by itself', async () => {
  await page.getByRole('searchbox', { name: 'Filter workers' }).clear();
  await router.stop();
  await state(page, 'lost');
  assert.match(await text(page, '#outage'), /Check that stoker serve is running.*The figures below are from \d\d:\d\d:\d\d/);
  assert.doesNotMatch(await text(page, 'header'), /ready/);
  await page.locator('#decisions .heading').evaluate((heading) => heading.scrollIntoView());
  const [scrolled, top] = await page.locator('#outage').evaluate((notice) => [scrollY, notice.getBoundingClientRect().top]);
  assert.ok(scrolled > 300 && top >= 0, `after scrolling by ${scrolled} the notice is at ${top}`);
  await page.evaluate(() => scrollTo(0, 0));
  await checkEveryForm(page, 'lost');
  await serve('--listen', '127.0.0.1:0', '--admin', new URL(router.admin).host);
  await state(page, 'live');
  assert.ok(await page.locator('#outage').isHidden());
});

test('roles are shown, and both halves of a split request', async () => {
  assert.equal(await page.locator('.role').count(), 0);
  const [prefiller, decoder] = await Promise.all(['prefill', 'decode'].map((role) => mock('--role', role)));
  const split = await stoker(['serve', ...freePorts, '--disaggregate', 'always', '--worker', `${prefiller.url},id=<i>gpu-0</i>`, '--worker', `${decoder.url},id=gpu-1`],
    /serving url=(?<url>\S+) admin=(?<admin>\S+) /);
  await page.goto(`${split.admin}/`);
  await shows(page, '#workers .segments', 'Ready 2');
  assert.deepEqual(await texts(page, '#workers .role'), ['Prefill', 'Decode']);

  for (const end of ['one', 'two']) assert.equal(await complete('stoker-mock', 'confidential '.repeat(200) + end, split), 200);
  await shows(page, '#decisions tr:nth-child(2)', 'transferred');
  assert.deepEqual(await texts(page, '#decisions tr:first-child .half'), ['Prefill <i>gpu-0</i>', 'Decode gpu-1']);
  await checkEveryForm(page, 'split');
  await page.getByRole('searchbox', { name: 'Filter workers' }).fill('decode');
  assert.deepEqual(await texts(page, '#workers td:first-child b'), ['gpu-1']);
});

await import('./trouble.mjs');
