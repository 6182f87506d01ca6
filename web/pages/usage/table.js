// The rows of a usage report. The server sorts them, since a page of them may not hold the largest of another column.
import { jobName } from "../../lib/findings.js";
import { MIN_SHOWN, capitalized, cardName, fixed, money, percent } from "../../lib/format.js";
import { links } from "../../lib/links.js";
import { here, queryString } from "../../lib/router.js";
import { html } from "../../lib/ui.js";
import { dotted } from "../../components/layout.js";
import { Pager } from "../../components/pager.js";
import { Empty } from "../../components/states.js";
import { Table } from "../../components/table.js";

/** @typedef {import("api").UsageRow} Row */
/** @typedef {import("api").UsageReport} Report */
/** @typedef {import("../../components/table.js").Column<Row>} Column */

/** @type {Record<string, string>} What a click on a row groups that row's hours by. */
const NARROWER = {
  user: "job",
  account: "user",
  partition: "user",
  namespace: "workload",
  workload: "job",
  node: "job",
  model: "user",
};
/** @type {Record<string, string>} */
const UNNAMED = { namespace: "Not in a pod", workload: "Not in a pod", partition: "No partition" };
export const CALENDAR = ["day", "week", "month"];
const MIN_BAR_FRACTION = 0.002; // as a share of the longest

/** @type {(row: Row, report: Report) => import("../../lib/ui.js").Children} Every link keeps the period. */
function rowName({ name, job, user, since, until }, report) {
  const { by } = report;
  if (name == null) return html`<span class="note">${UNNAMED[by] ?? "Not known"}</span>`;
  if (job) {
    const period = queryString({ since: Math.floor(report.since), until: Math.ceil(report.until) });
    const id = job.array_id ?? job.id;
    return html`<a class="link" href=${links.job(job).split("?")[0] + period}>${jobName(job)}</a>
      <div class="note">${dotted(id !== jobName(job) && id, user)}</div>`;
  }
  const narrowed =
    since && until
      ? { by: "user", since: Math.floor(since), until: Math.ceil(until) }
      : { by: NARROWER[by], [by]: name };
  return html`<a class=${by === "node" ? "link place" : "link"} href=${here({ ...narrowed, cursor: null })}>${by === "model" ? cardName(name) : name}</a>`;
}

/** @param {{row: Row, most: number}} props */
function UsageBar({ row, most }) {
  /** @type {(hours: number, color: string, kind?: string) => unknown} */
  const part = (hours, color, kind) =>
    hours / most > MIN_BAR_FRACTION &&
    html`<i class=${kind} style=${{ width: `${(100 * hours) / most}%`, backgroundColor: `var(--${color})` }}></i>`;
  return html`<span class="usage-bar">
    ${part(row.used_hours, "bar")}${part(row.wasted_hours, "warning-fill", "hatched")}
    ${part(row.held_hours - row.used_hours - row.wasted_hours, "heat-1")}
  </span>`;
}

/** @param {Report} report @returns {Column[]} */
function columnsOf(report) {
  const { by, rows, currency } = report;
  const most = Math.max(...rows.map((row) => row.held_hours));
  /** @type {(title: string, value: (row: Row) => number | null | undefined, kind?: string, format?: typeof fixed) => Column} */
  const numberColumn = (title, value, kind, format = fixed) => ({
    title,
    class: kind,
    numeric: true,
    sort: value,
    cell(row) {
      const neverObserved = row.since != null && row.mean_gpus_held == null;
      const shown = neverObserved && title !== "No data" ? null : value(row);
      return (shown ?? 0) < MIN_SHOWN ? html`<span class="note">${format(shown)}</span>` : format(shown);
    },
  });
  /** @type {(title: string, value: (row: Row) => number | null | undefined) => Column[]} */
  const whereKnown = (title, value) =>
    rows.some(value) ? [{ ...numberColumn(title, value, "minor"), sort: undefined }] : [];
  const title = capitalized(by) + (CALENDAR.includes(by) ? " (UTC)" : "");
  return [
    { title, key: "name", class: "name", cell: (row) => rowName(row, report), sort: (row) => row.name },
    { title: "Hours", class: "wide minor", cell: (row) => html`<${UsageBar} row=${row} most=${most} />` },
    numberColumn("Held", (row) => row.held_hours),
    numberColumn("Used", (row) => row.used_hours, currency == null ? undefined : "minor"),
    numberColumn("Weighted", (row) => row.weighted_hours, "minor"),
    numberColumn("Wasted", (row) => row.wasted_hours),
    numberColumn("Idle", (row) => row.idle_hours, "minor"),
    numberColumn("Stalled", (row) => row.stalled_hours, "minor"),
    numberColumn("Stray", (row) => row.stray_hours, "minor"),
    numberColumn("Utilization", (row) => row.mean_utilization, "minor", percent),
    numberColumn("kWh", (row) => row.energy_kwh, "minor"),
    ...(currency == null ? [] : [numberColumn("Cost", (row) => row.cost, undefined, money)]),
    ...whereKnown("Peak GPUs", (row) => row.peak_gpus_held),
    ...whereKnown("No data", (row) => row.no_data_hours),
  ];
}

/** @param {Report} report */
export function usageTable(report) {
  if (!report.rows.length) {
    const held = Object.keys(report.filters ?? {}).length ? "Nothing that matches held a GPU" : "No GPU was held";
    return html`<${Empty} icon="chip" title="${report.observed_hours ? held : "Nothing was recorded"} in this period" />`;
  }
  return html`
    <${Table} presorted label="Usage" columns=${columnsOf(report)} rows=${report.rows}
      order=${CALENDAR.includes(report.by) ? "name" : "-held"} rowKey=${(/** @type {Row} */ row) => `${row.name} ${row.user}`} />
    <ul class="legend minor">
      <li><i class="swatch" style=${{ color: "var(--bar)" }}></i>Used: 1% utilization or more</li>
      <li><i class="swatch hatched" style=${{ color: "var(--warning-fill)" }}></i>Wasted: idle, stalled or stray</li>
      <li><i class="swatch" style=${{ color: "var(--heat-1)" }}></i>Short pauses, or not known</li>
    </ul>
    <${Pager} next=${report.next} />
  `;
}
