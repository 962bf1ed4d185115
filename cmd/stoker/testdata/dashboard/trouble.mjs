// The dashboard of a fleet in trouble: workers that fail, freeze and die, and requests that are refused.
// fleet.mjs runs it, in the same browser.

import assert from 'node:assert/strict';
import { execFile } from 'node:child_process';
import { once } from 'node:events';
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { createServer, request } from 'node:http';
import { tmpdir } from 'node:os';
import { after, test } from 'node:test';
import { promisify } from 'node:util';
import { checkEveryForm, freePorts, open, shows, state, stoker, text, texts } from './rig.mjs';

const serve = (...args) => stoker(['serve', ...freePorts, ...args], /serving url=(?<url>\S+) admin=(?<admin>\S+) /);
const mock = (model, speedup = 0) => stoker(['mock', '--listen', '127.0.0.1:0', '--speedup', speedup, '--model', model], /^(?<url>http\S+)\n/m);
const [first, second, sick, frozen, coder, slow] = await Promise.all([...Array(4).fill('chat').map((model) => mock(model)), mock('coder'), mock('slow', 0.02)]);

// Before one engine stands a server that fails every sixth request, with an error that quotes the prompt.
let seen = 0;
const flaky = createServer((incoming, reply) => {
  if (incoming.url === '/v1/completions' && ++seen % 6 === 0) {
    reply.writeHead(500, { 'Content-Type': 'application/json' });
    return incoming.pipe(reply);
  }
  const { method, headers } = incoming;
  incoming.pipe(request(sick.url + incoming.url, { method, headers }, (answer) => answer.pipe(reply.writeHead(answer.statusCode, answer.headers))).on('error', () => reply.destroy()));
}).listen(0, '127.0.0.1');
await once(flaky, 'listening');

const folder = mkdtempSync(`${tmpdir()}/stoker-`);
writeFileSync(`${folder}/keys`, 'sk-roomy-0123456789abcdef,name=agents\nsk-tight-0123456789abcdef,name=interns,rpm=1\n', { mode: 0o600 });
after(() => {
  rmSync(folder, { recursive: true });
  flaky.close().closeAllConnections();
});

const urls = { 'gpu-1': first.url, 'gpu-2': second.url, 'gpu-3': `http://127.0.0.1:${flaky.address().port}`, 'gpu-4': frozen.url, 'coder-1': coder.url };
const [router, full, sleepy] = await Promise.all([
  serve(...Object.entries(urls).flatMap(([id, url]) => ['--worker', `${url},id=${id}`])),
  serve('--worker', `${slow.url},id=slow-1`, '--max-queue', '1', '--slo-ttft', '0', '--api-key-file', `${folder}/keys`),
  serve('--worker', `${sick.url},id=sleeper`, '--wake-timeout', '1m'),
]);
const page = await open(`${router.admin}/`);

const send = ({ url }, id, body, headers, signal) => fetch(`${url}/v1/completions`, {
  method: 'POST', signal, headers: { 'X-Request-Id': id, ...headers }, body: JSON.stringify({ model: 'chat', max_tokens: 2, stream: true, ...body }),
});

async function complete(...args) {
  const reply = await send(...args);
  await reply.text();
  return reply;
}

const get = async ({ admin }, path) => (await fetch(`${admin}/${path}`)).json();
const ctl = async ({ admin }, ...args) => (await promisify(execFile)(process.env.BINARY, ['ctl', '--admin', admin, ...args])).stdout;
const row = (id) => `#workers tr:has(b:text-is("${id}"), b :text-is("${id}"))`;
const card = (kind) => `.finding[data-kind=${kind}]`;

async function until(done) {
  for (const deadline = Date.now() + 90_000; !(await done()); await new Promise((resolve) => setTimeout(resolve, 20))) {
    assert.ok(Date.now() < deadline, `it never came true: ${done}`);
  }
}

async function find(id) {
  await page.getByRole('searchbox', { name: 'Request id' }).fill(id);
  await page.keyboard.press('Enter');
  await shows(page, '#found h2', id.trim());
}

const story = 'Once upon a confidential time. '.repeat(200);
const hangUp = new AbortController();

test('a sound fleet is green', async () => {
  await shows(page, '#workers .segments', 'Ready 5');
  await complete(router, 'first-turn', { prompt: story }, { 'X-Stoker-Worker': 'gpu-1' });
  await until(async () => (await get(router, 'workers')).workers.some(({ id, indexed_blocks: blocks }) => id === 'gpu-1' && blocks > 0));
  await shows(page, '#diagnosis .good', 'No faults found');
  if (process.env.SCREENSHOTS) await checkEveryForm(page, 'calm');
});

test('trouble comes', async () => {
  for (let n = 0; seen < 18; n++) assert.equal((await complete(router, `job-${n}`, { prompt: `${n} confidential` })).status, 200);

  frozen.signal('SIGSTOP');
  await Promise.all([first.stop(), coder.stop()]);
  await until(async () => (await get(router, 'workers')).workers.some(({ id, silent }) => id === 'gpu-4' && silent));
  await until(async () => (await get(router, 'workers')).workers.filter(({ id, state }) => id !== 'gpu-4' && state === 'down').length === 2);
  assert.equal((await complete(router, 'second-turn', { prompt: `${story} And then?` })).status, 200);
  assert.equal((await complete(router, 'for-coder', { model: 'coder', prompt: 'confidential' })).status, 503);
});

test('a frozen worker is not plain green', async () => {
  await shows(page, `${row('gpu-4')} .badge:not(.good)`, /Not answering|Down/);
  assert.match(await text(page, `${row('gpu-4')} .reason`), /frozen|timed out/);
});

test('the banner names a dead model, its workers and what to do', async () => {
  await shows(page, card('model_down'), /No worker of coder is ready.*restart them/);
  assert.deepEqual(await texts(page, `${card('model_down')} .subjects bdi`), ['coder', 'coder-1']);
  await shows(page, card('worker_down'), 'gpu-1 is down');
  assert.equal(await page.locator('#diagnosis .good').count(), 0);
  assert.match(await ctl(router, 'status'), /model_down in coder on coder-1/);
});

test('a down worker’s reason is plain, and wraps between words', async () => {
  const reason = page.locator(`${row('gpu-1')} .reason bdi`);
  assert.equal(await reason.textContent(), 'Nothing listens on its port (connection refused)');
  for (const width of [375, 820, 1360]) {
    await page.setViewportSize({ width, height: 900 });
    const broken = await reason.evaluate(({ firstChild: node }) => [...node.data.matchAll(/\S+/g)].filter(({ 0: word, index }) => {
      const range = new Range();
      range.setStart(node, index);
      range.setEnd(node, index + word.length);
      return range.getClientRects().length > 1;
    }));
    assert.deepEqual(broken, []);
  }
});

test('a request that left a dead worker says so, and its blocks are cached nowhere', async () => {
  await shows(page, '#decisions', /gpu-1 held more of the prompt \(9\d% against none\), but it was down\./);
  assert.doesNotMatch(await text(page, '#decisions'), /load made/);
  assert.equal((await get(router, 'misses')).elsewhere, 0);
});

test('a worker that fails one request in six shows it on its row', async () => {
  await shows(page, `${row('gpu-3')} .badge.warning`, 'Failing requests');
  assert.match(await text(page, `${row('gpu-3')} .setbacks`), /^3 errors 3 retries/);
  assert.equal(await text(page, `${row('gpu-2')} td:nth-child(2)`), 'Ready');
  assert.match(await ctl(router, 'status'), /gpu-3 .*worker_failing.*\(3 errors, 3 retries\)/);
  if (process.env.SCREENSHOTS) await checkEveryForm(page, 'trouble');
});

test('a row shows migrations and ejections too', async () => {
  // The router's own entries gain them on their way to the page.
  const workers = (await get(router, 'workers')).workers.map((worker) => ({ ...worker, migrations: 2, ejections: 1 }));
  await page.route('**/workers', (route) => route.fulfill({ json: { workers } }));
  await shows(page, `${row('gpu-2')} .setbacks`, '2 migrations 1 ejection');
  await page.unroute('**/workers');
});

test('the search box finds a request, with each attempt', async () => {
  const { id, worker } = (await get(router, 'decisions')).troubled.findLast(({ retries }) => retries === 1);
  await find(` ${id} `);
  const attempts = await texts(page, '#found li');
  assert.equal(attempts.length, 2);
  assert.match(attempts[0], /Error.*gpu-3 rank 0.*gpu-3 answered with an error \(status 500\)/);
  assert.match(attempts[1], new RegExp(`Served.*${worker} rank 0`));
  assert.match(await text(page, '#found dl'), /Modelchat.*RoutePOST \/v1\/completions/);
  const printed = await ctl(router, 'request', id);
  assert.match(printed, /Model: +chat\n[^]*1 +gpu-3 +0 .* error +gpu-3 answered[^]*2 .* served/);
  assert.doesNotMatch(printed + (await page.content()), /confidential/);
  await checkEveryForm(page, 'search');

  await find('for-coder');
  assert.match(await text(page, '#found'), /Failed, 503.*No worker of its model was ready.*coder/);
  await find('<i>nobody</i>');
  assert.match(await text(page, '#found'), /no such request/);
  assert.equal(await page.locator('#found i').count(), 0);
  await assert.rejects(ctl(router, 'request', 'nobody'), /knows no request "nobody"/);
});

test('a full queue and a rate limit each have their own words', async () => {
  await page.goto(`${full.admin}/`);
  await shows(page, '#workers .segments', 'Ready 1');
  const body = (n) => ({ model: 'slow', prompt: `${n} confidential `.repeat(n === 'long' ? 1 : 5000), max_tokens: 100_000 });
  const as = (key) => ({ Authorization: `Bearer sk-${key}-0123456789abcdef` });
  const stage = (id, want) => until(async () => (await get(full, `decisions?id=${id}`)).decisions[0]?.stage === want);
  for (const [id, key, want] of [['long', 'tight', 'streaming'], ['big', 'roomy', 'sent'], ['next', 'roomy', 'queued']]) {
    send(full, id, body(id), as(key), hangUp.signal).then((reply) => reply.text()).catch(() => {});
    await stage(id, want);
  }
  for (let n = 0; n < 7; n++) assert.equal((await complete(full, `late-${n}`, body(n), as(n % 2 ? 'tight' : 'roomy'))).status, 429);

  await shows(page, card('requests_refused'), /of the latest requests for slow \(4 of 4\), because every worker was busy.*raise --max-queue.*slow-1/);
  await shows(page, card('requests_refused'), /over their rate limits.*interns/);
  assert.deepEqual((await texts(page, '#decisions td:nth-child(3)')).slice(0, 2),
    ['Every worker was busy, and the router\'s queue was full (--max-queue).', 'Its API key was over its rate limit.']);
});

test('a request is followed while it runs', async () => {
  await find('next');
  assert.match(await text(page, '#found'), /Running: queued.*Keyagents/);
  await find('long');
  assert.match(await text(page, '#found'), /Running: streaming.*slow-1/);
  assert.doesNotMatch(await page.content(), /sk-tight|sk-roomy/);
  if (process.env.SCREENSHOTS) await checkEveryForm(page, 'refusing');
  hangUp.abort();
  await shows(page, '#found', 'The client left before the reply was whole.');
});

test('a model that sleeps is no fault', async () => {
  await until(async () => (await get(sleepy, 'scale')).models.some(({ model }) => model === 'chat'));
  await ctl(sleepy, 'drain', 'sleeper');
  await page.goto(`${sleepy.admin}/`);
  await state(page, 'live');
  await shows(page, '#diagnosis', 'chat will wake when a request comes');
  assert.equal(await page.locator('#diagnosis :is(.bad, .warning)').count(), 0);
  assert.match(await ctl(sleepy, 'status'), /Asleep until a request comes: chat\n+No findings/);
});

test('it raises no error', () => assert.deepEqual(page.complaints.filter((complaint) => !complaint.startsWith('fetched http://127.0.0.1:')), []));
