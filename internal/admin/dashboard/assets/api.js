// Fetches the router's state, with the admin token if one has been given.

const timeoutMS = 10_000;
// The router's own advice for a wrong token is about headers.
const wrongToken = 'That is not this router’s admin token. Paste the token alone, or ask whoever runs the router for it.';

/** Thrown when the router wants a token, or another one. */
export class TokenNeeded extends Error {}

// A browser may forbid storage. The token then lasts until the page is reloaded.
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return undefined;
  }
}

let token = withStorage((storage) => storage.getItem('stoker-token')) ?? '';

export function setToken(value) {
  token = value;
  withStorage((storage) => storage.setItem('stoker-token', value));
}

async function get(path, cancelled) {
  // A header is bytes, each given as one character.
  const bytes = String.fromCharCode(...new TextEncoder().encode(token));
  const headers = token ? { Authorization: `Bearer ${bytes}` } : {};
  const signal = AbortSignal.any([cancelled, AbortSignal.timeout(timeoutMS)]);
  const reply = await fetch(path, { headers, signal, cache: 'no-store' }).catch(() => {
    throw new Error(`The router does not answer. Check that stoker serve is running, and that ${location.host} still leads to its admin port.`);
  });
  if (reply.ok) return reply.json();
  const message = (await reply.json().catch(() => undefined))?.error?.message ?? `status ${reply.status}`;
  if (reply.status === 401) throw new TokenNeeded(token && (message.includes('Bearer') ? wrongToken : `Refused: ${message}.`));
  throw new Error(`The router refused /${path.split('?')[0]}: ${message}.`);
}

/** Returns everything that the page shows. Paths are relative, so that a proxy may add a prefix. */
export async function fetchState(window, cancelled) {
  const activity = await get(`activity?window=${window}`, cancelled); // Alone, so that a wrong token costs one refusal.
  const [{ workers }, misses, { findings, asleep }, decisions] = await Promise.all(
    ['workers', 'misses', 'diagnosis', 'decisions'].map((path) => get(path, cancelled)));
  return { activity, workers, misses, findings, asleep, decisions };
}

/** Returns the requests that have an id. */
export const fetchRequests = (id, cancelled) => get(`decisions?${new URLSearchParams({ id })}`, cancelled);
