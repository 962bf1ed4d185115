// Chooses round values for a chart's axes.

/** Returns evenly spaced round values from 0 to at least highest, in at most so many steps. */
export function valueTicks(highest, steps, wholeOnly) {
  const least = Math.max(highest / steps, wholeOnly ? 1 : 0) || 1 / steps;
  const power = 10 ** Math.floor(Math.log10(least));
  const step = power * [1, 2, 2.5, 5, 10].find((m) => m * power >= least && !(wholeOnly && (m * power) % 1));
  return Array.from({ length: Math.max(Math.ceil(highest / step - 1e-9), 1) + 1 }, (_, i) => i * step);
}

const timeSteps = [10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200].map((seconds) => seconds * 1000);

/** Returns about so many round local times between two others, in milliseconds, and the step between them. */
export function timeTicks(from, to, most) {
  const step = timeSteps.find((step) => (to - from) / step <= most) ?? timeSteps.at(-1);
  const zone = new Date(to).getTimezoneOffset() * 60_000;
  const times = [];
  for (let time = Math.ceil((from - zone) / step) * step + zone; time <= to; time += step) times.push(time);
  return { times, step };
}
