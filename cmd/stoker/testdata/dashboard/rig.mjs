// What the scenarios share: Stoker's processes, a browser, and the checks that every view must pass.

import assert from 'node:assert/strict';
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { createRequire } from 'node:module';
import { after } from 'node:test';

const { BINARY, BROWSER_DIR, SCREENSHOTS } = process.env;
const require = createRequire(`${BROWSER_DIR}/`);
const patienceMS = 90_000;

const browser = await require('playwright-core').chromium.launch({ executablePath: `${BROWSER_DIR}/chromium`, args: ['--disable-quic'] });
const children = [];
after(async () => {
  for (const child of children) child.kill('SIGKILL');
  await browser.close();
});

export const freePorts = ['--listen', '127.0.0.1:0', '--admin', '127.0.0.1:0'];

/** Runs the binary until its output matches, and returns the named groups and ways to stop and to signal it. */
export function stoker(args, ready) {
  const child = spawn(BINARY, args);
  children.push(child);
  const stop = () => child.kill('SIGKILL') && once(child, 'exit');
  return new Promise((resolve, reject) => {
    let output = '';
    for (const stream of [child.stdout, child.stderr]) {
      stream.on('data', (data) => {
        const match = ready.exec((output += data));
        if (match) resolve({ ...match.groups, stop, signal: (name) => child.kill(name) });
      });
    }
    const fail = () => reject(new Error(`stoker ${args[0]} did not come up:\n${output}`));
    child.on('exit', fail);
    setTimeout(fail, patienceMS).unref();
  });
}

/** Opens a page that notes every error and every request to another origin. */
export async function open(url) {
  const context = await browser.newContext({ viewport: { width: 1360, height: 900 }, permissions: ['clipboard-read', 'clipboard-write'] });
  context.setDefaultTimeout(patienceMS);
  const page = Object.assign(await context.newPage(), { complaints: [] });
  page.on('console', (message) => ['error', 'warning'].includes(message.type()) && page.complaints.push(message.text()));
  page.on('pageerror', (error) => page.complaints.push(error.stack));
  page.on('request', (request) => new URL(request.url()).origin !== new URL(url).origin && page.complaints.push(`fetched ${request.url()}`));
  await page.goto(url);
  return page;
}

export const state = (page, name) => page.waitForSelector(`body[data-state="${name}"]`);
export const text = (page, selector) => page.locator(selector).textContent();
export const texts = (page, selector) => page.locator(selector).allTextContents();
export const shows = (page, selector, hasText) => page.locator(selector, { hasText }).first().waitFor();

const forms = { light: [1360, 'light'], dark: [1360, 'dark'], narrow: [375, 'light'] };

/** Checks that the page fits and is accessible in light, in dark and on a narrow screen. */
export async function checkEveryForm(page, name) {
  await page.evaluate(require('axe-core').source);
  for (const [form, [width, colorScheme]] of Object.entries(forms)) {
    await page.setViewportSize({ width, height: 900 });
    await page.emulateMedia({ colorScheme });
    const { overflow, faults } = await page.evaluate(async () => {
      await new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve))); // The charts redraw.
      const { violations } = await axe.run({ preload: false, resultTypes: ['violations'] });
      return {
        overflow: document.documentElement.scrollWidth - innerWidth,
        faults: violations.map(({ id, nodes }) => `${id} at ${nodes[0].html}: ${nodes[0].failureSummary}`),
      };
    });
    if (SCREENSHOTS) await page.screenshot({ path: `${SCREENSHOTS}/${name}-${form}.png`, fullPage: true });
    assert.deepEqual({ name, form, overflow, faults }, { name, form, overflow: 0, faults: [] });
  }
  await page.setViewportSize({ width: forms.light[0], height: 900 });
}
