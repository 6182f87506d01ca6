// A job on all its nodes. One that has ended is known only to history.
import { apiUrl } from "../../lib/api.js";
import { jobKind, jobName } from "../../lib/findings.js";
import { DAY, counted, dateTime, decimal, duration, percent, size } from "../../lib/format.js";
import { usePoll } from "../../lib/poll.js";
import { route } from "../../lib/router.js";
import { now } from "../../lib/session.js";
import { html } from "../../lib/ui.js";
import { useRange } from "../../charts/range.js";
import { PastAlerts } from "../../components/alert-table.js";
import { FiringSection } from "../../components/firing.js";
import { PageHead, Section, dotted } from "../../components/layout.js";
import { Place, User } from "../../components/names.js";
import { Causes, FailureNotice, PostMortems } from "../../components/postmortems.js";
import { loaded } from "../../components/states.js";
import { Table } from "../../components/table.js";
import { JobCharts } from "./job-charts.js";
import { JobVerdict } from "./job-verdict.js";
import { Placements, SilentNodes } from "./placements.js";

/** @typedef {import("api").JobGpu} JobGpu */

const MARGIN_SECONDS = 120;

/** @type {import("../../components/table.js").Column<JobGpu>[]} */
const PAST_GPUS = [
  { title: "GPU", class: "wide", cell: (row) => html`<${Place} node=${row.node} gpus=${[row.gpu]} />` },
  { title: "Peak memory", numeric: true, cell: (row) => size(row.peak_memory) },
  { title: "Mean busy", numeric: true, cell: (row) => percent(row.mean_utilization) },
  { title: "Hours held", class: "minor", numeric: true, cell: (row) => decimal(row.held_hours) },
];

/** @param {{id: string, running?: import("api").RunningJob, report?: import("api").JobReport}} props */
function Job({ id, running, report }) {
  const job = running?.job ?? report?.jobs[0] ?? { id, kind: "process" };
  const { query } = route.use();
  let range = useRange();
  // A link from Usage brings its period, and the charts then show the job's part in it.
  const [periodStart, periodEnd] = [Number(query.get("since")), Number(query.get("until"))];
  const isPast = !running || (running.stale && report && report.last_seen < range.since);
  if (report && (isPast || periodEnd) && !query.has("range") && !query.has("from")) {
    const until = Math.min(report.last_seen + MARGIN_SECONDS, periodEnd || Infinity);
    const since = Math.max(report.first_seen - MARGIN_SECONDS, until - 30 * DAY, periodStart || 0);
    if (since < until) range = { name: null, since, until };
  }
  const started = running?.started_at ?? report?.first_seen;
  const about = dotted(
    `${jobKind(job)} ${job.id}`,
    html`<${User} name=${running?.user ?? report?.users[0]} />`,
    job.account && `account ${job.account}`,
    job.workload && `${job.workload_kind} ${job.workload}`,
    running && !running.stale
      ? started && `running for ${duration(now() - started)}`
      : report && `last seen ${dateTime(report.last_seen)}`,
  );
  const failure = report?.postmortems.find(({ confirmed }) => confirmed);
  const ended = !running && report?.ended;
  const isUnknown = running ? running.stale : Boolean(report?.silent_nodes?.length);
  const mark = ended
    ? html`<span class="tag">Ended</span>`
    : isUnknown && html`<span class="tag warning">Unknown</span>`;
  const firing = ended ? [] : (report?.findings.filter((alert) => alert.state === "firing") ?? []);
  const fixesShown = [...firing, ...(failure?.findings ?? [])].map((finding) => finding.fix);
  const nodes = new Set(running?.placements.map((placement) => placement.node));
  /** @param {import("api").Alert} alert */
  const isAbout = (alert) => [alert, ...(alert.at_risk ?? [])].some((party) => party.job?.id === job.id);

  return html`
    <${PageHead} title=${jobName(job)} trail=${[["Overview", "./"]]} about=${about} mark=${mark} />
    <${SilentNodes} placements=${running?.placements ?? []}>What the job is doing there is unknown.<//>
    ${running?.command && html`<p class="command mono">${running.command}</p>`}
    ${report && html`<${JobVerdict} report=${report} shown=${fixesShown} />`}
    ${failure && html`<${FailureNotice} postmortem=${failure} /><${Causes} postmortem=${failure} />`}
    ${!ended && html`<${FiringSection} filter=${{ job: job.id, or_at_risk: true }} keep=${isAbout} />`}
    <${JobCharts} id=${job.id} range=${range} alerts=${report?.findings} />
    <${Section} title="GPUs" note=${running && `${running.placements.length} on ${counted(nodes.size, "node")}`}>
      ${
        running
          ? html`<${Placements} jobs=${[running]} />`
          : html`<${Table} label="GPUs" columns=${PAST_GPUS} rows=${report?.gpus} rowKey=${(/** @type {JobGpu} */ row) => row.uuid} />`
      }
    <//>
    <${PostMortems} postmortems=${report?.postmortems} />
    <${PastAlerts} alerts=${report?.findings.filter((alert) => ended || alert.state === "resolved")} />
  `;
}

/** @param {{id: string}} props */
export function JobPage({ id }) {
  // The list route also answers for an ended job, where the single job's route would fail at every poll.
  /** @type {import("../../lib/poll.js").Polled<import("api").JobList>} */
  const live = usePoll(apiUrl("jobs", { id }));
  /** @type {import("../../lib/poll.js").Polled<import("api").JobReport>} */
  const past = usePoll(apiUrl("usage/job", { id }), 15);
  const running = live.data?.jobs[0];
  const known = running ? past.data || past.error : live.data && past.data;
  const error = live.error ?? (running ? undefined : past.error);
  return loaded({ data: known, error }, () => html`<${Job} id=${id} running=${running} report=${past.data} />`, {
    page: true,
  });
}
