// Held, used and wasted GPU-hours, by owner.
import { apiUrl } from "../lib/api.js";
import { DASH, MIN_SHOWN, decimal, fixed, percent, period } from "../lib/format.js";
import { links } from "../lib/links.js";
import { usePoll } from "../lib/poll.js";
import { here, route } from "../lib/router.js";
import { html } from "../lib/ui.js";
import { Icon } from "../components/icons.js";
import { Choice, Stats, PageHead, Section, dotted } from "../components/layout.js";
import { JobLink, User } from "../components/names.js";
import { Pager } from "../components/pager.js";
import { Empty, loaded } from "../components/states.js";
import { Table } from "../components/table.js";
import { usageStats } from "./owner/parts.js";

/** @typedef {import("api").UsageRow} Row */
/** @typedef {import("api").UsageReport} Report */

const GROUPINGS = {
  user: "User",
  job: "Job",
  account: "Account",
  namespace: "Namespace",
  workload: "Workload",
  node: "Node",
};
// What a click on a row groups that row's hours by.
const NARROWER = { account: "user", namespace: "workload", workload: "job" };
const PERIODS = ["24h", "7d", "30d"];
const FILTERS = ["user", "account", "namespace", "workload", "node"];
const PAGE_SIZE = 200;
const MIN_BAR_FRACTION = 0.002; // as a share of the longest

/** @type {(row: Row, by: Report["by"]) => import("../lib/ui.js").Children} */
function owner({ name, job, user }, by) {
  if (name == null)
    return html`<span class="note">${by === "namespace" || by === "workload" ? "Not in a pod" : "Not known"}</span>`;
  if (by === "user") return html`<${User} name=${name} />`;
  if (by === "job") return html`<${JobLink} job=${job} /> <span class="note minor">${user}</span>`;
  const href = by === "node" ? links.node(name) : here({ by: NARROWER[by], [by]: name, cursor: null });
  return html`<a class="link" href=${href}>${name}</a>`;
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

/** @param {Report} report @returns {import("../components/table.js").Column<Row>[]} */
function columnsOf({ by, rows }) {
  const most = Math.max(...rows.map((row) => row.held_hours));
  /** @type {(title: string, value: (row: Row) => number | null, kind?: string) => import("../components/table.js").Column<Row>} */
  const hours = (title, value, kind) => ({
    title,
    class: kind,
    numeric: true,
    sort: value,
    cell: (row) =>
      (value(row) ?? 0) < MIN_SHOWN ? html`<span class="note">${fixed(value(row))}</span>` : fixed(value(row)),
  });
  return [
    { title: GROUPINGS[by], class: "name", cell: (row) => owner(row, by), sort: (row) => row.name },
    { title: "Hours", class: "wide minor", cell: (row) => html`<${UsageBar} row=${row} most=${most} />` },
    hours("Held", (row) => row.held_hours),
    hours("Used", (row) => row.used_hours),
    hours("Wasted", (row) => row.wasted_hours),
    hours("Idle", (row) => row.idle_hours, "minor"),
    hours("Stalled", (row) => row.stalled_hours, "minor"),
    hours("Stray", (row) => row.stray_hours, "minor"),
    {
      title: "Utilization",
      class: "minor",
      numeric: true,
      cell: (row) => percent(row.mean_utilization),
      sort: (row) => row.mean_utilization,
    },
    hours("kWh", (row) => row.energy_kwh, "minor"),
  ];
}

/** @param {Report} report */
function table(report) {
  if (!report.rows.length) {
    return html`<${Empty} icon="chip" title="No GPU was held in this period" />`;
  }
  return html`
    <${Table} label="Usage" columns=${columnsOf(report)} rows=${report.rows} order="-held" rowKey=${(/** @type {Row} */ row) => `${row.name} ${row.user}`} />
    <ul class="legend minor">
      <li><i class="swatch" style=${{ color: "var(--bar)" }}></i>Used</li>
      <li><i class="swatch hatched" style=${{ color: "var(--warning-fill)" }}></i>Wasted: idle, stalled or stray</li>
      <li><i class="swatch" style=${{ color: "var(--heat-1)" }}></i>Short pauses, or not known</li>
    </ul>
    <${Pager} next=${report.next} />
  `;
}

/** @param {Report} report */
const totals = ({ total, since, recorded_since: recordedSince, no_data_hours: missing }) => [
  ...usageStats(total),
  { label: "Utilization", value: percent(total.mean_utilization), note: "mean while held" },
  { label: "Energy", value: total.energy_kwh == null ? DASH : `${decimal(total.energy_kwh)} kWh`, note: "while held" },
  // Before the records begin everything is missing, which the heading already says.
  ...(missing >= MIN_SHOWN && (recordedSince ?? Infinity) <= since
    ? [{ label: "No data", value: decimal(missing), note: "GPU-hours not seen" }]
    : []),
];

export function UsagePage() {
  const { query } = route.use();
  const [by, since] = [query.get("by") ?? "user", query.get("since") ?? "7d"];
  const filters = FILTERS.filter((name) => query.get(name));
  const asked = {
    by,
    since,
    until: query.get("until"),
    ...Object.fromEntries(filters.map((name) => [name, query.get(name)])),
  };
  /** @type {import("../lib/poll.js").Polled<Report>} */
  const polled = usePoll(apiUrl("usage", { ...asked, limit: PAGE_SIZE, cursor: query.get("cursor") }), 30);
  const { data } = polled;
  const start = data && Math.max(data.since, data.recorded_since ?? 0);
  const about = dotted(
    data && start && period(start, data.until),
    data && start !== data.since && "all that has been recorded",
  );
  const grouping = html`
    ${filters.map(
      (name) => html`<a class="button small" href=${here({ [name]: null, cursor: null })} title="Remove this filter">
        ${name}: ${query.get(name)}<${Icon} name="close" />
      </a>`,
    )}
    <${Choice} label="Group by" name="by" value=${by} options=${Object.entries(GROUPINGS)} clear=${["cursor", "sort"]} />
  `;

  return html`
    <${PageHead} title="Usage" about=${about}>
      <${Choice} label="Period" name="since" value=${since} options=${PERIODS.map((name) => [name, name])} clear=${["until", "cursor"]} />
      <a class="button" download href=${apiUrl("usage", { ...asked, format: "csv" })}><${Icon} name="download" />Export CSV</a>
    <//>
    ${data && html`<${Stats} stats=${totals(data)} />`}
    <${Section} title="GPU-hours" actions=${grouping}>${loaded(polled, table)}<//>
  `;
}
