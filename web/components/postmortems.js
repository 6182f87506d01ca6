// Post-mortems: as a list, and as a notice to whoever lost the job.
import { apiUrl } from "../lib/api.js";
import { titleOf } from "../lib/findings.js";
import { DAY, dateTime, duration } from "../lib/format.js";
import { links } from "../lib/links.js";
import { usePoll } from "../lib/poll.js";
import { now, useMe } from "../lib/session.js";
import { html } from "../lib/ui.js";
import { CauseList } from "./finding.js";
import { Section, dotted } from "./layout.js";
import { Place, User } from "./names.js";
import { Notice } from "./states.js";
import { Table } from "./table.js";

/** @typedef {import("api").PostMortem} PostMortem */

/** @type {Record<string, string>} */
const OBSERVATIONS = {
  growth: "Unconfirmed: its memory was growing",
  neighbour: "Unconfirmed: a neighbour held memory",
  stray: "Unconfirmed: a stray context held memory",
};
/** @param {PostMortem} postmortem */
export const causeOf = ({ findings, likely_cause: cause }) =>
  findings?.length ? titleOf(findings[0].kind) : (OBSERVATIONS[cause] ?? "Unconfirmed");

const GPU_OOM_KINDS = ["oom_capacity", "oom_neighbour", "oom_fragmentation", "oom_preallocation"];
/** @param {PostMortem} postmortem An end that nothing confirms may have been a normal one, so it only "ended". */
export function headlineOf({ victim, confirmed, findings }) {
  if (!confirmed) return `${victim.name} ended`;
  return `${victim.name} ${GPU_OOM_KINDS.includes(findings?.[0]?.kind ?? "") ? "ran out of memory" : "failed"}`;
}

/** @param {{postmortem: PostMortem}} props The findings of a confirmed post-mortem, as far as the reader may see them. */
export function Causes({ postmortem }) {
  const { findings = [], log_withheld: withheld } = postmortem;
  if (withheld) {
    return html`<div class="cause panel padded stack tight">
      <h2>${causeOf(postmortem)}</h2>
      <p>Only the job's owner and admins see the details, since they quote its log. If the log is yours, paste it
        into <a class="link" href="explain">Explain</a>.</p>
    </div>`;
  }
  return html`<${CauseList} findings=${findings} />`;
}

/** @type {import("./table.js").Column<PostMortem>[]} */
const COLUMNS = [
  {
    title: "Process",
    class: "name phone-wide",
    cell: (row) => html`<a class="link" href=${links.postmortem(row.id)}><strong>${row.victim.name}</strong></a>
      <div class="phone-only">
        <p>${causeOf(row)}</p>
        <p class="note">${dotted(row.victim.user && html`<${User} name=${row.victim.user} />`, html`<${Place} node=${row.node} gpus=${[row.gpu]} />`)}</p>
      </div>`,
  },
  { title: "Where", class: "name minor", cell: ({ node, gpu }) => html`<${Place} node=${node} gpus=${[gpu]} />` },
  { title: "Owner", class: "name minor", cell: ({ victim }) => html`<${User} name=${victim.user} />` },
  { title: "Cause", class: "wide minor", cell: causeOf },
  { title: "Ended", numeric: true, cell: ({ time }) => dateTime(time) },
];

/** @param {{postmortems: PostMortem[]}} props */
export const PostMortemTable = ({ postmortems }) =>
  html`<${Table} label="Post-mortems" columns=${COLUMNS} rows=${postmortems} rowKey=${(/** @type {PostMortem} */ row) => row.id} />`;

/** @param {{postmortems?: PostMortem[], hasMore?: boolean}} props With no post-mortems, it draws nothing. */
export const PostMortems = ({ postmortems, hasMore }) =>
  postmortems?.length
    ? html`<${Section} title="Post-mortems"
        note=${hasMore ? `only the latest ${postmortems.length}` : "Processes that failed, or left a nearly full card"}
        actions=${hasMore && html`<a class="button small" href="alerts/postmortems">All post-mortems</a>`}>
        <${PostMortemTable} postmortems=${postmortems} />
      <//>`
    : null;

/** @param {{filter: import("../lib/router.js").Query}} props */
export function PostMortemSection({ filter }) {
  /** @type {import("../lib/poll.js").Polled<import("api").PostMortemList>} */
  const { data } = usePoll(apiUrl("postmortems", { ...filter, limit: 10 }), 15);
  return html`<${PostMortems} postmortems=${data?.postmortems} hasMore=${Boolean(data?.next)} />`;
}

/** @param {{postmortem: PostMortem}} props */
export function FailureNotice({ postmortem }) {
  const { id, victim, node, gpu, time, rank } = postmortem;
  const whose = victim.user === useMe() ? "Your " : "";
  return html`<${Notice} level="warning">
    <strong>${whose}${headlineOf(postmortem)}</strong> on ${node}, GPU ${gpu}${rank != null && ` (rank ${rank})`}, ${duration(now() - time)} ago.${" "}
    <a class="link nowrap" href=${links.postmortem(id)}>Read the post-mortem</a>
  <//>`;
}

/** @param {{user: string}} props A dead job's alert has resolved, so only this notice tells its owner of a failure. */
export function RecentFailure({ user }) {
  /** @type {import("../lib/poll.js").Polled<import("api").PostMortemList>} */
  const { data } = usePoll(user && apiUrl("postmortems", { user, limit: 20 }), 15);
  const failures = data?.postmortems.filter(({ confirmed }) => confirmed) ?? [];
  // The latest may be only another rank's timeout, and its job's first error says more.
  const latest =
    failures.find(({ victim, secondary }) => !secondary && victim.job?.id === failures[0].victim.job?.id) ??
    failures[0];
  return latest && now() - latest.time < DAY && html`<${FailureNotice} postmortem=${latest} />`;
}
