// One row for each process on each GPU.
import { jobName, misplacedWord, misplacement } from "../../lib/findings.js";
import { DASH, duration, percent, size } from "../../lib/format.js";
import { links } from "../../lib/links.js";
import { html } from "../../lib/ui.js";
import { Section } from "../../components/layout.js";
import { JobLink, User } from "../../components/names.js";
import { Empty } from "../../components/states.js";
import { Table } from "../../components/table.js";

/** @typedef {import("api").Allocation & {gpu: import("api").Gpu, process?: import("api").ProcessReport}} Row */

/** @param {{node: import("api").NodeDetail, gpus: readonly import("api").Gpu[]}} props */
export function Processes({ node, gpus }) {
  const processes = new Map(node.report?.processes?.map((process) => [process.pid, process]));
  const rows = gpus.flatMap((gpu) =>
    (gpu.allocations ?? []).map((one) => ({ ...one, gpu, process: processes.get(one.pid) })),
  );
  /** @param {Row} row */
  const age = (row) => (row.process?.start_time == null ? null : node.now - row.process.start_time);

  /** @param {Row} row */
  function name({ gpu, pid, process, kind }) {
    const alert = misplacement(node, gpu.uuid, pid);
    return html`<span class="inline">
      <span class="clip">${process?.name ?? DASH}</span>
      ${alert && html`<a class="tag warning" href=${links.alert(alert.id)}>${misplacedWord(alert)}</a>`}
      ${kind && kind !== "compute" && html`<span class="tag">${kind}</span>`}
      ${process?.state === "T" && html`<span class="tag">Stopped</span>`}
    </span>`;
  }

  /** @type {import("../../components/table.js").Column<Row>[]} */
  const columns = [
    { title: "GPU", cell: (row) => row.gpu.index, sort: (row) => row.gpu.index },
    { title: "Process", class: "name", cell: name, sort: (row) => row.process?.name },
    {
      title: "User",
      class: "name",
      cell: (row) => html`<${User} name=${row.process?.user} />`,
      sort: (row) => row.process?.user,
    },
    {
      title: "Job",
      class: "name minor",
      cell: (row) => html`<${JobLink} job=${row.process?.job} />`,
      sort: (row) => row.process && jobName(row.process.job),
    },
    { title: "Memory", numeric: true, cell: (row) => size(row.memory_used), sort: (row) => row.memory_used },
    { title: "Busy", numeric: true, cell: (row) => percent(row.sm_utilization), sort: (row) => row.sm_utilization },
    { title: "Age", numeric: true, cell: (row) => duration(age(row)), sort: age },
    { title: "PID", numeric: true, cell: (row) => row.pid, sort: (row) => row.pid },
    {
      title: "Command",
      class: "wide",
      cell: ({ process }) => html`<span class="mono note" title=${process?.command}>${process?.command ?? DASH}</span>`,
      sort: (row) => row.process?.command,
    },
  ];
  const readable = gpus.some((gpu) => gpu.allocations);

  return html`<${Section} title="Processes">
    ${
      rows.length
        ? html`<${Table} label="Processes" columns=${gpus.length > 1 ? columns : columns.slice(1)} rows=${rows}
          order=${gpus.length > 1 ? "gpu" : "-memory"} rowKey=${(/** @type {Row} */ row) => `${row.gpu.uuid} ${row.pid}`} />`
        : html`<${Empty} title=${readable ? "Nothing is running here" : "The processes cannot be read"} />`
    }
  <//>`;
}
