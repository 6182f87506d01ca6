// A chart of what is combined over nodes. It says which nodes' missing readings leave it incomplete.
import { counted } from "../../lib/format.js";
import { html } from "../../lib/ui.js";
import { Chart, LAG_SECONDS, seriesColor } from "../../charts/chart.js";

export const MAX_NODES_NAMED = 3;
const MAX_GPUS_STACKED = 12;

/** @param {string[]} nodes */
const named = (nodes) => (nodes.length > MAX_NODES_NAMED ? counted(nodes.length, "node") : nodes.join(", "));

/** @param {import("../../charts/chart.js").ChartProps & {history: import("api").OwnerHistory}} props */
export function TotalChart(props) {
  const { times, step, gaps = [], nodes_left_out: leftOut = [] } = props.history;
  const isUnknown = times.map((time) => gaps.some(({ since, until }) => since <= time && time < until));
  // The top of a stack of GPUs is a total too.
  /** @param {import("../../charts/chart.js").Column} values */
  const known = (values) => values.map((value, at) => (isUnknown[at] ? null : value));
  const series = props.series.map((one) => ({ ...one, values: known(one.values) }));

  // The latest steps always wait for some node's next push, which is not worth a mention.
  const outages = gaps.filter(({ since }) => times[times.length - 1] - since >= Math.max(step, LAG_SECONDS));
  /** @type {[number, number][]} */
  const periods = [];
  for (const { since, until } of [...outages].sort((a, b) => a.since - b.since)) {
    const last = periods.at(-1);
    if (last && last[1] >= since) last[1] = Math.max(last[1], until);
    else periods.push([since, until]);
  }
  const label = `Unknown: no readings from ${named([...new Set(outages.map(({ node }) => node))])}`;
  const without = leftOut.length > 0 && `Without ${named(leftOut)}: no readings in this range`;
  return html`<${Chart} ...${props} series=${series} shadings=${periods.length ? [{ label, color: "ink-3", periods }] : []}
    note=${[without, props.note].filter(Boolean).join(". ")} />`;
}

/** @param {import("api").ShareSeries} share */
export const placeOf = (share) => `${share.node} GPU ${share.gpu}`;

/** @param {import("api").OwnerHistory} history */
export function memoryByGpu(history) {
  const gpus = history.gpus ?? [];
  return gpus.length > MAX_GPUS_STACKED || history.gpus_left_out
    ? [{ label: "All GPUs' peaks, summed", values: history.peak_memory ?? [], color: "series-1", area: true }]
    : gpus.map((one, place) => ({
        label: placeOf(one),
        values: one.peak_memory,
        color: seriesColor(place),
        area: true,
      }));
}
