// The GPUs that running jobs are on, and a notice for those whose nodes are not reporting.
import { cardName, counted, dateTime, percent, size } from "../../lib/format.js";
import { html } from "../../lib/ui.js";
import { JobLink, Place } from "../../components/names.js";
import { Notice } from "../../components/states.js";
import { Table } from "../../components/table.js";
import { MAX_NODES_NAMED } from "./totals.js";

/** @typedef {import("api").Placement & {job: import("api").Job}} Row */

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
function grantText({ granted, pids, stale }) {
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
  { title: "Grant", class: "wide minor", cell: grantText },
];

/** @param {{jobs: import("api").RunningJob[], named?: boolean}} props `named` adds each row's job */
export function Placements({ jobs, named }) {
  const rows = jobs.flatMap(({ job, placements }) => placements.map((placement) => ({ ...placement, job })));
  return html`<${Table} label="GPUs" columns=${named ? COLUMNS : COLUMNS.slice(1)} rows=${rows}
    rowKey=${(/** @type {Row} */ row) => `${row.job.id} ${row.gpu_uuid}`} />`;
}
