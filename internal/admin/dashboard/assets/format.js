// Writes numbers for people. A missing one is a dash.

const orDash = (format) => (value) => (Number.isFinite(value) ? format(value) : '–');
const numbers = (options) => new Intl.NumberFormat('en', options).format;

export const whole = orDash(numbers({ maximumFractionDigits: 0 }));
export const compact = orDash(numbers({ notation: 'compact', maximumSignificantDigits: 3 }));
export const percent = orDash(numbers({ style: 'percent', minimumFractionDigits: 1, maximumFractionDigits: 1 }));
export const wholePercent = orDash(numbers({ style: 'percent' }));

const threeDigits = numbers({ maximumSignificantDigits: 3 });

export const milliseconds = orDash((ms) => (ms < 999.5 ? `${threeDigits(ms)} ms` : `${threeDigits(ms / 1000)} s`));

export const plural = (n, noun, nouns = `${noun}s`) => `${whole(n)} ${n === 1 ? noun : nouns}`;

/** Writes a length of time in its largest unit that gives 2 or more. */
export function span(seconds) {
  const [unit, size] = [['day', 86400], ['hour', 3600], ['minute', 60]].find(([, size]) => seconds >= 2 * size) ?? ['second', 1];
  return plural(Math.round(seconds / size), unit);
}

/** Writes a local time of day, from anything that Date takes. */
export const clock = (time, withSeconds = true) => new Date(time).toTimeString().slice(0, withSeconds ? 8 : 5);

/** Returns part over total, or undefined when there is no total. */
export const share = (part, total) => (total > 0 ? part / total : undefined);
