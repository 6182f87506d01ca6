// Numbers and times as people read them. They match the server's own sentences, and unknown is always a dash.

/** @typedef {number | null | undefined} Reading */

export const DASH = "–";
export const MIB = 2 ** 20;
export const GIB = 2 ** 30;
export const HOUR = 3600;
export const DAY = 86400;
/** Anything less rounds to 0.0. */
export const MIN_SHOWN = 0.05;
/** Below this share of a card, memory is only the driver's rounding. */
export const NOTABLE_SHARE = 0.01;

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const tenths = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const alwaysTenths = new Intl.NumberFormat("en", { minimumFractionDigits: 1, maximumFractionDigits: 1 });

/** @type {(value: Reading) => string} */
export const number = (value) => (value == null ? DASH : whole.format(value));

/** @type {(value: Reading) => string} A small value is never rounded to zero. */
export const decimal = (value) =>
  value == null ? DASH : value > 0 && value < MIN_SHOWN ? "<0.1" : tenths.format(value);

/** @type {(value: Reading) => string} For a column, in which the decimal points line up. */
export const fixed = (value) => (value == null ? DASH : alwaysTenths.format(value));

/** @type {(value: Reading) => string} */
export const money = (value) =>
  value?.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 }) ?? DASH;

/** @type {(value: Reading) => string} */
export const percent = (value) => (value == null ? DASH : `${whole.format(value)}%`);

/** @type {(unit: string) => (value: Reading) => string} */
const withUnit = (unit) => (value) => (value == null ? DASH : `${Math.round(value)}\u00a0${unit}`);
export const watts = withUnit("W");
export const celsius = withUnit("°C");
export const megahertz = withUnit("MHz");

/** @param {Reading} value in watts */
export function totalPower(value) {
  if (value == null || value < 1e3) return watts(value);
  return value < 1e6 ? `${tenths.format(value / 1e3)}\u00a0kW` : `${tenths.format(value / 1e6)}\u00a0MW`;
}

/** @param {Reading} bytes */
export function size(bytes) {
  if (bytes == null) return DASH;
  if (bytes < 2 * GIB) return `${Math.round(bytes / MIB)}\u00a0MiB`;
  if (bytes < 1000 * GIB) return `${tenths.format(bytes / GIB)}\u00a0GiB`;
  return `${tenths.format(bytes / GIB / 1024)}\u00a0TiB`;
}

/** @param {Reading} seconds */
export function duration(seconds) {
  if (seconds == null) return DASH;
  if (seconds < 90) return `${Math.max(0, Math.round(seconds))}\u00a0s`;
  if (seconds < 90 * 60) return `${Math.round(seconds / 60)}\u00a0min`;
  if (seconds < 2 * DAY) return `${tenths.format(seconds / HOUR)}\u00a0h`;
  return `${tenths.format(seconds / DAY)}\u00a0days`;
}

/** @type {(count: number, noun: string, plural?: string) => string} */
export const counted = (count, noun, plural = `${noun}s`) => `${whole.format(count)} ${count === 1 ? noun : plural}`;

/** @type {(options: Intl.DateTimeFormatOptions) => (time: number) => string} */
function timeFormat(options) {
  /** @type {Intl.DateTimeFormat | undefined} */
  let format;
  return (time) => (format ??= new Intl.DateTimeFormat("en", { hourCycle: "h23", ...options })).format(time * 1000);
}
export const clock = timeFormat({ hour: "2-digit", minute: "2-digit" });
export const clockSeconds = timeFormat({ hour: "2-digit", minute: "2-digit", second: "2-digit" });
export const date = timeFormat({ month: "short", day: "numeric" });
/** @param {number} time */
export const dateTime = (time) => `${date(time)}, ${clock(time)}`;
/** @type {(since: number, until: number, present?: number) => string} It names years unless all three share one. */
export function period(since, until, present = until) {
  const years = [since, until, present].map((time) => new Date(time * 1000).getFullYear());
  if (new Set(years).size > 1)
    return [since, until].map((time, at) => `${date(time)}, ${years[at]}, ${clock(time)}`).join(" to ");
  return `${dateTime(since)} to ${date(since) === date(until) ? clock(until) : dateTime(until)}`;
}

/**
 * "GPU 3", "GPUs 0–3, 6".
 * @param {readonly number[]} indices
 */
export function gpuList(indices) {
  /** @type {number[][]} */
  const runs = [];
  for (const index of [...indices].sort((a, b) => a - b)) {
    const run = runs.at(-1);
    if (run && run.at(-1) === index - 1) run.push(index);
    else runs.push([index]);
  }
  const text = runs.map((run) => (run.length > 2 ? `${run[0]}–${run.at(-1)}` : run.join(", "))).join(", ");
  return `${indices.length === 1 ? "GPU" : "GPUs"}\u00a0${text}`;
}

/** @param {readonly string[]} names "a, b", or "a and 7 more" */
export const nodeList = (names) =>
  names.length > 2 ? `${names[0]} and ${number(names.length - 1)} more` : names.join(", ");

/** @param {string | null | undefined} name such as "NVIDIA H100 80GB HBM3" */
export const cardName = (name) =>
  name?.replace(/^(NVIDIA|Tesla) (GeForce )?| HBM\w+$/g, "").replace(/-SXM\d?-/, " ") ?? "Unknown card";

/** @param {string} text */
export const capitalized = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** @param {string} word such as "reset_required" */
export const sentenceCase = (word) => capitalized(word).replaceAll("_", " ");

export const byName = new Intl.Collator("en", { numeric: true }).compare;

/** @type {<T>(items: readonly T[], value: (item: T) => Reading) => number} */
export const sum = (items, value) => items.reduce((total, item) => total + (value(item) ?? 0), 0);

/** @type {<T>(items: readonly T[], value: (item: T) => Reading) => number | null} Unknown if every part is. */
export const knownSum = (items, value) => (items.some((item) => value(item) != null) ? sum(items, value) : null);
