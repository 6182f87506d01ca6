// The charts of one GPU, which its own page, an alert and a post-mortem all show.
import { apiUrl } from "../lib/api.js";
import { HOUR, celsius, decimal, duration, megahertz, percent, size, watts } from "../lib/format.js";
import { titleOf } from "../lib/findings.js";
import { links } from "../lib/links.js";
import { usePoll } from "../lib/poll.js";
import { html } from "../lib/ui.js";
import { Chart, peaksNote } from "./chart.js";
import { memorySeries } from "./process-memory.js";

/** @typedef {import("api").Alert} Alert */
/** @typedef {import("api").GpuHistory} GpuHistory */
/** @typedef {import("./chart.js").Series} Series */
/**
 * @typedef {object} GpuChartProps
 * @property {GpuHistory} history
 * @property {[number, number]} span
 * @property {Alert[]} alerts
 * @property {import("./chart.js").Marker[]} [markers]
 * @property {import("./chart.js").Forecast} [forecast]
 * @property {(since: number, until: number) => void} [onZoom]
 */

const MAX_ALERTS = 1000; // the most that the API gives at once
// NVML's clock event reasons.
export const THROTTLES = [
  { label: "Power cap", mask: 0x4, color: "series-4", routine: true },
  { label: "Thermal or hardware slowdown", mask: 0x8 | 0x20 | 0x40, color: "warning-fill" },
  { label: "Power brake", mask: 0x80, color: "critical-fill" },
];

/**
 * The alerts that were firing on a node, or on one of its GPUs, at any time in a range.
 * @type {(place: {node: string, gpu?: string}, range: import("./range.js").Range) => Alert[]}
 */
export function useAlertsDuring(place, range) {
  // Rounded, so that the URL does not change at every redraw of a range that follows the clock.
  const since = Math.floor(range.since / HOUR) * HOUR;
  const { data } = usePoll(
    apiUrl("alerts", { ...place, state: "all", since, until: range.name ? null : range.until, limit: MAX_ALERTS }),
    5,
  );
  return data?.alerts ?? [];
}

/** @param {Alert[]} alerts @returns {import("./chart.js").Marker[]} */
export const markersOf = (alerts) =>
  alerts.map((alert) => ({
    time: alert.started_at,
    level: alert.severity,
    label: titleOf(alert.kind) + (alert.state === "resolved" ? " (resolved)" : ""),
    href: links.alert(alert.id),
  }));

/**
 * @param {Alert[]} alerts @param {GpuHistory} history
 * @returns {import("./chart.js").Forecast | undefined}
 */
export function forecastOf(alerts, history) {
  const alert = alerts.find(
    (one) => one.state === "firing" && one.eta_seconds && one.growth_bytes_per_second && !one.mig_uuid,
  );
  const value = history.gpu?.readings?.memory_used?.max.findLast((used) => used != null);
  if (!alert?.eta_seconds || value == null) return undefined;
  const time = alert.observed_at;
  const [low, high] = alert.eta_range_seconds ?? [alert.eta_seconds, alert.eta_seconds];
  const color = alert.severity === "critical" ? "critical-fill" : "warning-fill";
  const label = `Forecast: full in ${duration(low) === duration(high) ? "" : `${duration(low)} to `}${duration(high)}`;
  return { time, value, earliest: time + low, likeliest: time + alert.eta_seconds, latest: time + high, color, label };
}

/**
 * Makes room for a forecast on the right, but never more than half as much as the past takes.
 * @param {{since: number, until: number}} range @param {import("./chart.js").Forecast} [forecast]
 * @returns {[number, number]}
 */
export function spanWith({ since, until }, forecast) {
  const ahead = forecast ? Math.min((until - since) / 2, (forecast.latest - until) * 1.1) : 0;
  return [since, until + Math.max(0, ahead)];
}

/** @type {(history: GpuHistory, name: string, label: string, color?: string) => Series[]} */
function reading(history, name, label, color = "series-1") {
  const band = history.gpu?.readings?.[name];
  return band ? [{ label, values: band.mean, band, color }] : [];
}

/** @param {GpuChartProps} props */
export function MemoryChart(props) {
  const total = props.history.gpu?.memory_total;
  return html`<${Chart} tall ...${props} title="Memory by process" format=${size} series=${memorySeries(props)}
    limit=${total ? { value: total, label: "Capacity" } : undefined} note=${peaksNote(props.history)} />`;
}

/** @param {GpuChartProps} props A context is a sliver beside a whole card, so this gives it a scale of its own. */
export function StrayChart(props) {
  const strays = memorySeries(props).filter((one) => one.hatched);
  const used = props.history.gpu?.readings?.memory_used?.mean ?? [];
  const series = strays.map((one) => ({
    ...one,
    hatched: false,
    heights: undefined,
    values: one.values.map((value, at) => value ?? (used[at] == null ? null : 0)),
  }));
  return html`<${Chart} ...${props} title="Stray memory alone" format=${size} series=${series} />`;
}

/** @param {GpuChartProps} props */
export function ActivityChart(props) {
  const real = reading(props.history, "sm_activity", "SM activity", "series-2");
  const series = [
    ...reading(props.history, "utilization", "Utilization"),
    ...real,
    ...reading(props.history, "tensor_activity", "Tensor", "series-3").map((one) => ({ ...one, dashed: true })),
  ];
  return html`<${Chart} ...${props} title="Utilization and real activity" format=${percent} series=${series}
    note=${!real.length && "SM activity is not reported by this card"} />`;
}

/** @param {GpuChartProps} props */
export function PowerChart(props) {
  const limit = props.history.gpu?.power_limit_watts;
  return html`<${Chart} ...${props} title="Power" format=${watts} series=${reading(props.history, "power_watts", "Draw")}
    limit=${limit ? { value: limit, label: "Limit" } : undefined} />`;
}

/** @param {GpuChartProps} props */
export const TemperatureChart = (props) =>
  html`<${Chart} ...${props} title="Temperature" format=${celsius} series=${reading(props.history, "temperature_celsius", "GPU")} />`;

/** @param {{times: number[], step: number}} history @param {(number | null)[] | undefined} seen @param {number} mask */
export function periodsWith({ times, step }, seen, mask) {
  /** @type {[number, number][]} */
  const periods = [];
  seen?.forEach((reasons, at) => {
    if (!((reasons ?? 0) & mask)) return;
    const last = periods.at(-1);
    if (last && last[1] === times[at]) last[1] += step;
    else periods.push([times[at], times[at] + step]);
  });
  return periods;
}

/** @param {GpuChartProps} props */
export function ClockChart(props) {
  const { history } = props;
  const shadings = THROTTLES.map((one) => ({
    ...one,
    periods: periodsWith(history, history.gpu?.clock_event_reasons, one.mask),
  })).filter((one) => one.periods.length);
  const known = history.gpu?.clock_event_reasons.some((reasons) => reasons != null);
  return html`<${Chart} ...${props} title="Clock and throttling" format=${megahertz} shadings=${shadings}
    series=${reading(history, "sm_clock_mhz", "SM clock")} note=${known && !shadings.length && "Not throttled in this range"} />`;
}

const LINK_COUNTERS = [
  { name: "pcie_replays", label: "PCIe replays", color: "series-1" },
  { name: "nvlink_crc_errors", label: "NVLink CRC errors", color: "series-2" },
];

/** How fast each link counter rose, in errors a minute. One that fell was reset, which leaves a gap.
 * @param {GpuHistory} history @returns {Series[]} */
function linkErrorSeries(history) {
  // The counters are read every 30 s, so a rate over less than a minute would be a row of spikes.
  const steps = Math.ceil(60 / history.step);
  const minutes = (steps * history.step) / 60;
  return LINK_COUNTERS.flatMap(({ name, label, color }) => {
    const band = history.gpu?.readings?.[name];
    if (!band) return [];
    const values = band.max.map((count, at) => {
      const before = band.max[at - steps];
      return count == null || before == null || count < before ? null : (count - before) / minutes;
    });
    return [{ label, values, color }];
  });
}

/** @param {GpuHistory} history */
export const hasLinkErrors = (history) => linkErrorSeries(history).some((one) => one.values.some(Boolean));

/** @param {GpuChartProps} props */
export function LinkErrorChart(props) {
  const { history } = props;
  return html`<${Chart} ...${props} title="Link errors a minute" format=${decimal} series=${linkErrorSeries(history)}
    note=${!hasLinkErrors(history) && "None in this range"} />`;
}
