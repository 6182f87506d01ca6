// A GPU's memory by process. Memory runs out at a peak, so every step shows peaks, where other charts show means.
import { isMisplaced } from "../lib/findings.js";
import { NOTABLE_SHARE, counted, knownSum, sum } from "../lib/format.js";
import { seriesColor } from "./chart.js";

/** @typedef {import("api").ProcessSeries} ProcessSeries */
/** @typedef {import("./chart.js").Column} Column */
/** @typedef {import("./chart.js").Series} Series */
/** @typedef {{memory: Column, peak_memory: Column}} Holder a process, or the memory that no process accounts for */

const MAX_PROCESSES = 6;

/** @param {ProcessSeries} process */
const nameOf = ({ name, user, pid }) => [...new Set([name, user, pid && `pid ${pid}`])].filter(Boolean).join(" · ");

/** @param {Column} values */
const highest = (values) => Math.max(0, ...values.map((value) => value ?? 0));

/**
 * How high each holder is drawn. Processes that took turns within a step would stack to more than the card held, so
 * its peak is shared out: first to the highest, and then to the steadiest, which were the likeliest to be there with it.
 * @param {Holder[]} holders @param {Column | undefined} cardPeaks
 */
function stackedHeights(holders, cardPeaks) {
  const heights = new Map(holders.map((one) => [one, [...one.peak_memory]]));
  cardPeaks?.forEach((cardPeak, at) => {
    /** @param {Holder} one */
    const peak = (one) => one.peak_memory[at] ?? 0;
    /** @param {Holder} one */
    const steadiness = (one) => (one.memory[at] ?? 0) / peak(one);
    const [first, ...rest] = holders.filter(peak).sort((a, b) => peak(b) - peak(a));
    if (!first || cardPeak == null) return;
    const meanOfAll = sum(holders, (one) => one.memory[at]);
    let room = Math.max(0, Math.max(cardPeak, meanOfAll) - peak(first));
    for (const one of rest.sort((a, b) => steadiness(b) - steadiness(a))) {
      const height = Math.min(peak(one), room);
      /** @type {Column} */ (heights.get(one))[at] = height;
      room -= height;
    }
  });
  return heights;
}

/**
 * The card's memory beyond that of its processes, if there is much of it.
 * @type {(processes: ProcessSeries[], used: import("api").Band, notable: number) => Holder | undefined}
 */
function unaccounted(processes, used, notable) {
  /** @type {(card: Column, field: keyof Holder) => Column} */
  const beyond = (card, field) =>
    card.map((total, at) => total && Math.max(0, total - sum(processes, (one) => one[field][at])));
  const memory = beyond(used.mean, "memory");
  const peaks = beyond(used.max, "peak_memory").map((peak, at) =>
    peak == null ? null : Math.max(peak, memory[at] ?? 0),
  );
  return highest(memory) > notable ? { memory, peak_memory: peaks } : undefined;
}

/**
 * Those with the most area, and the one with the highest peak, which may have filled the card and died at once.
 * @param {ProcessSeries[]} processes
 */
function worthNaming(processes) {
  const [tallest, ...rest] = [...processes].sort((a, b) => highest(b.peak_memory) - highest(a.peak_memory));
  /** @param {ProcessSeries} one */
  const area = (one) => sum(one.memory, (value) => value);
  const chosen = [tallest, ...rest.sort((a, b) => area(b) - area(a))].slice(0, MAX_PROCESSES);
  return processes.filter((one) => chosen.includes(one));
}

/** @param {{history: import("api").GpuHistory, alerts: import("api").Alert[]}} props @returns {Series[]} */
export function memorySeries({ history, alerts }) {
  const processes = history.processes ?? [];
  const strayPids = new Set(alerts.filter(isMisplaced).flatMap((alert) => alert.pids));
  const strays = processes.filter((one) => one.pid != null && strayPids.has(one.pid));
  const placed = processes.filter((one) => !strays.includes(one));
  const named = worthNaming(placed);
  const rest = placed.filter((one) => !named.includes(one));
  const used = history.gpu?.readings?.memory_used;
  const notable = NOTABLE_SHARE * (history.gpu?.memory_total ?? 0);
  const unowned = used && unaccounted(processes, used, notable);
  const drawn = stackedHeights(unowned ? [...processes, unowned] : processes, used?.max);

  /** @type {(label: string, color: string, holders: Holder[]) => Series} */
  function area(label, color, holders) {
    const heights = history.times.map((_, at) => knownSum(holders, (one) => drawn.get(one)?.[at]));
    const values = heights.map((height, at) =>
      height == null ? null : Math.max(height, ...holders.map((one) => one.peak_memory[at] ?? 0)),
    );
    return { label, color, values, heights, area: true };
  }

  const series = named.map((one, place) => area(nameOf(one), seriesColor(place), [one]));
  if (rest.length) series.push(area(`${rest.length} more`, "bar-2", rest));
  if (unowned) series.push(area("No known process", "heat-2", [unowned]));
  if (strays.length) {
    const label = `Stray: ${strays.length === 1 ? nameOf(strays[0]) : counted(strays.length, "process", "processes")}`;
    series.push({ ...area(label, "warning-fill", strays), hatched: true });
  }
  if (!used) return series;
  // A card with no processes still has readings, and alerts to mark.
  if (!series.length) return [{ label: "In use", values: used.max, color: "heat-3" }];
  const isAboveTheStack = used.max.some((peak, at) => (peak ?? 0) - sum(series, (one) => one.heights?.[at]) > notable);
  return isAboveTheStack ? [...series, { label: "Peak", values: used.max, color: "ink-3", peak: true }] : series;
}
