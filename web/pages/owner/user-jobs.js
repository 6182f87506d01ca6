// One user's jobs: those that run, and those that have lately ended, with why.
import { apiUrl } from "../../lib/api.js";
import { jobKind, jobName } from "../../lib/findings.js";
import { dateTime, duration, knownSum, nodeList, number, percent, size } from "../../lib/format.js";
import { links } from "../../lib/links.js";
import { usePoll } from "../../lib/poll.js";
import { route, setQuery } from "../../lib/router.js";
import { now } from "../../lib/session.js";
import { html } from "../../lib/ui.js";
import { Choice, Section } from "../../components/layout.js";
import { JobLink, Place } from "../../components/names.js";
import { causeOf } from "../../components/postmortems.js";
import { Empty, loaded } from "../../components/states.js";
import { Table } from "../../components/table.js";
import { Placements } from "./placements.js";

/** @typedef {import("api").RunningJob} RunningJob */
/** @typedef {import("api").EndedJob} EndedJob */

// A sweep has a hundred jobs, which would push everything after them off the screen.
const FIRST_SHOWN = 10;
const MAX_ENDED_SHOWN = 1000; // the API's limit

/** @param {{job: import("api").Job}} row The jobs of a sweep share a name, so the id is shown too. */
const nameAndId = ({ job }) => html`<strong><${JobLink} job=${job} /></strong>
  ${!job.id.endsWith(jobName(job)) && html`<span class="note job-id" title="${jobKind(job)} ${job.id}">${job.id}</span>`}`;

/** @param {RunningJob} row */
function where({ placements }) {
  const nodes = [...new Set(placements.map((one) => one.node))];
  if (nodes.length !== 1) return `${placements.length} GPUs on ${nodeList(nodes) || "no node"}`;
  return html`<${Place} node=${nodes[0]} gpus=${placements.map((one) => one.gpu)} />`;
}

/** @param {RunningJob} row */
function stateText({ placements, started_at: started }) {
  if (placements.some((one) => one.stale)) return html`<span class="text-warning">Its node is not reporting</span>`;
  return started ? `Running for ${duration(now() - started)}` : "Granted, unused";
}

/** @param {RunningJob} row A sum that lacks a node's part is unknown. */
const memory = ({ placements }) =>
  placements.some((one) => one.stale) ? null : knownSum(placements, (one) => one.memory_used);

/** @param {RunningJob} row */
function busy({ placements }) {
  const known = placements.filter((one) => one.sm_utilization != null);
  const total = knownSum(known, (one) => one.sm_utilization);
  return total && total / known.length;
}

/** @type {import("../../components/table.js").Column<RunningJob>[]} */
const RUNNING = [
  { title: "Job", class: "job-name", cell: nameAndId, sort: (row) => row.job.id },
  { title: "Where", class: "wide wrap", cell: where, sort: (row) => row.placements[0]?.node },
  { title: "State", class: "minor", cell: stateText, sort: (row) => row.started_at },
  { title: "Memory", class: "minor", numeric: true, cell: (row) => size(memory(row)), sort: memory },
  { title: "Busy", numeric: true, cell: (row) => percent(busy(row)), sort: busy },
];

/** @param {EndedJob} row */
function why({ postmortem }) {
  if (!postmortem) return html`<span class="note">No failure seen</span>`;
  const text = `${postmortem.confirmed ? "Failed: " : ""}${causeOf(postmortem)}`;
  return html`<a class="link" href=${links.postmortem(postmortem.id)}>${text}</a>`;
}

/** @type {import("../../components/table.js").Column<EndedJob>[]} */
const ENDED = [
  { title: "Job", class: "job-name", cell: nameAndId },
  { title: "Why", class: "wide wrap", cell: why },
  { title: "Where", class: "minor", cell: (row) => html`<span class="place">${nodeList(row.nodes)}</span>` },
  { title: "Ran for", class: "minor", numeric: true, cell: (row) => duration(row.last_seen - row.first_seen) },
  { title: "Ended", numeric: true, cell: (row) => dateTime(row.last_seen) },
];

/** @param {{name: string, total: number}} props `name` is the parameter of the URL that keeps the choice */
function ShowAll({ name, total }) {
  const isAll = route.use().query.has(name);
  if (total <= FIRST_SHOWN) return null;
  return html`<div class="actions">
    <button class="button" onClick=${() => setQuery({ [name]: isAll ? null : "all" })}>
      ${isAll ? "Show fewer" : `Show all ${number(total)}`}
    </button>
  </div>`;
}

/** @param {{user: string, jobs: RunningJob[]}} props */
export function RunningJobs({ user, jobs }) {
  const { query } = route.use();
  const by = query.get("by") === "gpu" ? "gpu" : "";
  if (!jobs.length)
    return html`<${Section} title="Running jobs"><${Empty} title="Nothing of ${user}'s is on a GPU now" /><//>`;
  const options = [
    ["", "By job"],
    ["gpu", "By GPU"],
  ];
  const newestFirst = [...jobs].sort((a, b) => (b.started_at ?? 0) - (a.started_at ?? 0));
  const byJob = html`
    <${Table} label="Running jobs" columns=${RUNNING} rows=${newestFirst} maxRows=${query.has("running") ? Infinity : FIRST_SHOWN}
      rowKey=${(/** @type {RunningJob} */ row) => row.job.id} />
    <${ShowAll} name="running" total=${jobs.length} />
  `;
  return html`<${Section} title="Running jobs" actions=${html`<${Choice} label="Rows" name="by" value=${by} options=${options} />`}>
    ${by ? html`<${Placements} jobs=${jobs} named />` : byJob}
  <//>`;
}

/** @param {{user: string}} props */
export function EndedJobs({ user }) {
  const { query } = route.use();
  const failed = query.has("failed");
  const limit = query.has("ended") ? MAX_ENDED_SHOWN : FIRST_SHOWN;
  /** @type {import("../../lib/poll.js").Polled<import("api").EndedJobList>} */
  const polled = usePoll(apiUrl("ended-jobs", { user, since: "7d", failed, limit }), 15);
  const options = [
    ["", "All"],
    ["only", `Failed: ${number(polled.data?.failed)}`],
  ];
  const choice = html`<${Choice} label="Outcome" name="failed" value=${failed ? "only" : ""} options=${options} />`;
  return html`<${Section} title="Ended lately" note="In the last 7 days" actions=${Boolean(failed || polled.data?.failed) && choice}>
    ${loaded(polled, (list) =>
      list.jobs.length
        ? html`<${Table} label="Ended jobs" columns=${ENDED} rows=${list.jobs} rowKey=${(/** @type {EndedJob} */ row) => row.job.id} />
          <${ShowAll} name="ended" total=${Math.min(MAX_ENDED_SHOWN, failed ? list.failed : list.total)} />`
        : html`<p class="panel padded note">No job was seen to ${failed ? "fail" : "end"}.</p>`,
    )}
  <//>`;
}
