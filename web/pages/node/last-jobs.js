// The jobs that a node had when it stopped reporting.
import { Section } from "../../components/layout.js";
import { JobLink, User } from "../../components/names.js";
import { Table } from "../../components/table.js";
import { gpuList } from "../../lib/format.js";
import { html } from "../../lib/ui.js";

/** @typedef {import("api").RunningJob} Row */

/** @type {import("../../components/table.js").Column<Row>[]} */
const COLUMNS = [
  { title: "Job", class: "name", cell: (row) => html`<${JobLink} job=${row.job} />` },
  { title: "User", cell: (row) => html`<${User} name=${row.user} />` },
  { title: "GPUs", class: "wide", cell: (row) => gpuList(row.placements.map(({ gpu }) => gpu)) },
];

/** @param {{node: import("api").NodeSummary, uuid?: string}} props `uuid` keeps only the jobs of one GPU */
export function LastJobs({ node, uuid }) {
  const jobs = node.last_jobs?.filter(({ placements }) => placements.some((one) => !uuid || one.gpu_uuid === uuid));
  if (!jobs?.length) return null;
  return html`<${Section} title="Jobs at the last report" note="They may still be running">
    <${Table} label="Jobs at the last report" columns=${COLUMNS} rows=${jobs}
      rowKey=${(/** @type {Row} */ row) => `${row.user} ${row.job.id}`} />
  <//>`;
}
