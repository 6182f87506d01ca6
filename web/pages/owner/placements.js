// What the pages of a job and of a user have in common.
import { MIN_SHOWN, cardName, counted, dateTime, decimal, money, percent, size } from "../../lib/format.js";
import { html } from "../../lib/ui.js";
import { peaksNote, seriesColor } from "../../charts/chart.js";
import { useHistory, zoomTo } from "../../charts/range.js";
import { HistorySection, charts } from "../../charts/section.js";
import { AlertTable } from "../../components/alert-table.js";
import { Section } from "../../components/layout.js";
import { JobLink, Place } from "../../components/names.js";
import { Notice } from "../../components/states.js";
import { Table } from "../../components/table.js";
import { MAX_NODES_NAMED, TotalChart } from "./totals.js";

/** @typedef {import("api").Placement & {job: import("api").Job}} Row */

const MAX_GPUS_STACKED = 12;

/** @param {{placements: import("api").Placement[], children: import("../../lib/ui.js").Children}} props */
export function SilentNodes({ placements, children }) {
  const lastSeen = new Map(placements.filter((one) => one.stale).map((one) => [one.node, one.last_seen]));
  if (!lastSeen.size) return null;
  const named = [...lastSeen]
    .slice(0, MAX_NODES_NAMED)
    .map(
      ([node, time], place) =>
        html`${place > 0 && ", "}<${Place} node=${node} gpus=${[]} />${time && ` (last report ${dateTime(time)})`}`,
    );
  const more = lastSeen.size > MAX_NODES_NAMED && ` and ${lastSeen.size - MAX_NODES_NAMED} more`;
  return html`<${Notice} level="warning">
    <strong>${counted(lastSeen.size, "node is", "nodes are")} not reporting:</strong> ${named}${more}. ${children}
  <//>`;
}

/** @param {Row} row */
function standing({ granted, pids, stale }) {
  if (stale) return html`<span class="note">Its node is not reporting</span>`;
  if (!pids.length) return html`<span class="tag">Granted, unused</span>`;
  if (granted === false) return html`<span class="tag warning">Not granted</span>`;
  return html`<span class="note">${granted ? "Granted" : "No grant known"}</span>`;
}

/** @param {Row} row */
const memory = ({ memory_used: used, memory_total: total, granted, stale }) => html`<span class="meter">
  ${stale ? "Unknown" : size(used)}
  <span class="memory-bar">
    ${Boolean(used && total) && html`<i class=${granted === false ? "stray hatched" : null} style=${{ width: `${(100 * (used ?? 0)) / (total ?? 1)}%` }}></i>`}
  </span>
</span>`;

/** @type {import("../../components/table.js").Column<Row>[]} */
const COLUMNS = [
  { title: "Job", class: "name", cell: (row) => html`<${JobLink} job=${row.job} />`, sort: (row) => row.job.id },
  {
    title: "GPU",
    class: "name",
    cell: (row) => html`<${Place} node=${row.node} gpus=${[row.gpu]} />`,
    sort: (row) => `${row.node} ${row.gpu}`,
  },
  { title: "Card", class: "minor", cell: (row) => cardName(row.gpu_name), sort: (row) => row.gpu_name },
  { title: "Memory", numeric: true, cell: memory, sort: (row) => row.memory_used },
  { title: "Busy", numeric: true, cell: (row) => percent(row.sm_utilization), sort: (row) => row.sm_utilization },
  { title: "Grant", class: "wide minor", cell: standing },
];

/** @param {{jobs: import("api").RunningJob[], named?: boolean}} props `named` adds each row's job */
export function Placements({ jobs, named }) {
  const rows = jobs.flatMap(({ job, placements }) => placements.map((placement) => ({ ...placement, job })));
  return html`<${Table} label="GPUs" columns=${named ? COLUMNS : COLUMNS.slice(1)} rows=${rows}
    rowKey=${(/** @type {Row} */ row) => `${row.job.id} ${row.gpu_uuid}`} />`;
}

/** @param {import("api").Usage} usage @returns {import("../../components/layout.js").Stat[]} */
export function usageStats({ held_hours: held, used_hours: used, wasted_hours: wasted }) {
  /** @param {number} hours */
  const share = (hours) => held > 0 && `${percent((100 * hours) / held)} of held`;
  return [
    { label: "Held", value: decimal(held), note: "GPU-hours" },
    { label: "Used", value: decimal(used), note: share(used) },
    { label: "Wasted", value: decimal(wasted), note: share(wasted), tone: wasted >= MIN_SHOWN && "text-warning" },
  ];
}

/** @param {import("api").Usage} usage */
export const weightedStat = (usage) => ({
  label: "Weighted",
  value: decimal(usage.weighted_hours),
  note: `at ${percent(usage.mean_utilization)} utilization`,
});

/** @type {(usage: import("api").Usage, currency?: string | null) => import("../../components/layout.js").Stat[]} */
export function costStats({ energy_kwh: energy, cost, unpriced_hours: unpriced }, currency) {
  const note = unpriced ? `${currency}, without ${decimal(unpriced)} unpriced GPU-hours` : currency;
  return [
    { label: "Energy", value: decimal(energy), note: "kWh while held" },
    ...(currency == null ? [] : [{ label: "Cost", value: money(cost), note }]),
  ];
}

/** @param {import("api").ShareSeries} share */
export const placeOf = (share) => `${share.node} GPU ${share.gpu}`;

/** @param {import("api").OwnerHistory} history */
export function memorySeries(history) {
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

/** @param {{path: string, query: import("../../lib/router.js").Query, range: import("../../charts/range.js").Range}} props */
export function OwnerHistory({ path, query, range }) {
  /** @type {import("../../lib/poll.js").Polled<import("api").OwnerHistory>} */
  const polled = useHistory(path, { ...query, points: 200 }, range);
  return html`<${HistorySection} range=${range}>
    ${charts(polled, (history) => {
      const shared = { history, span: [range.since, range.until], onZoom: zoomTo };
      return html`
        <${TotalChart} ...${shared} title="Memory" format=${size} series=${memorySeries(history)} note=${peaksNote(history)} />
        <${TotalChart} ...${shared} title="Utilization" format=${percent}
          series=${[{ label: "Mean over the GPUs", values: history.utilization ?? [], color: "series-1" }]} />
      `;
    })}
  <//>`;
}

/** @param {{alerts?: import("api").Alert[]}} props */
export const PastAlerts = ({ alerts = [] }) =>
  alerts.length > 0 && html`<${Section} title="Past alerts"><${AlertTable} alerts=${alerts} /><//>`;
