// Likely OOMs: as a list, and as a notice to whoever lost the job.
import { apiUrl } from "../lib/api.js";
import { DAY, dateTime, duration } from "../lib/format.js";
import { links } from "../lib/links.js";
import { usePoll } from "../lib/poll.js";
import { now, useMe } from "../lib/session.js";
import { html } from "../lib/ui.js";
import { Section } from "./layout.js";
import { Place, User } from "./names.js";
import { Notice } from "./states.js";
import { Table } from "./table.js";

/** @typedef {import("api").PostMortem} PostMortem */

/** @type {Record<string, string>} */
const CAUSES = { growth: "Its own growth", neighbour: "A neighbour", stray: "A stray context" };
/** @param {PostMortem} postmortem */
export const causeOf = (postmortem) => CAUSES[postmortem.likely_cause] ?? "Unknown";

/** @type {import("./table.js").Column<PostMortem>[]} */
const COLUMNS = [
  {
    title: "Process",
    class: "name",
    cell: ({ id, victim }) => html`<a class="link" href=${links.postmortem(id)}><strong>${victim.name}</strong></a>`,
  },
  { title: "Where", class: "name", cell: ({ node, gpu }) => html`<${Place} node=${node} gpus=${[gpu]} />` },
  { title: "Owner", class: "name minor", cell: ({ victim }) => html`<${User} name=${victim.user} />` },
  { title: "Likely cause", class: "wide minor", cell: causeOf },
  { title: "Died", numeric: true, cell: ({ time }) => dateTime(time) },
];

/** @param {{postmortems: PostMortem[]}} props */
export const PostMortemTable = ({ postmortems }) =>
  html`<${Table} label="Post-mortems" columns=${COLUMNS} rows=${postmortems} rowKey=${(/** @type {PostMortem} */ row) => row.id} />`;

/** @param {{filter: import("../lib/router.js").Query}} props With no post-mortems, it draws nothing. */
export function PostMortemSection({ filter }) {
  /** @type {import("../lib/poll.js").Polled<import("api").PostMortemList>} */
  const { data } = usePoll(apiUrl("postmortems", { ...filter, limit: 10 }), 15);
  if (!data?.postmortems.length) return null;
  return html`<${Section} title="Post-mortems" note="Processes that likely ran out of memory">
    <${PostMortemTable} postmortems=${data.postmortems} />
  <//>`;
}

/** @param {{postmortem: PostMortem}} props */
export function Death({ postmortem: { id, victim, node, gpu, time } }) {
  const whose = victim.user === useMe() ? "Your " : "";
  return html`<${Notice} level="warning">
    <strong>${whose}${victim.name} likely ran out of memory</strong> on ${node}, GPU ${gpu}, ${duration(now() - time)} ago.${" "}
    <a class="link nowrap" href=${links.postmortem(id)}>Read the post-mortem</a>
  <//>`;
}

/** @param {{user: string}} props A dead job's alert has resolved, so only this notice tells its owner. */
export function RecentDeath({ user }) {
  /** @type {import("../lib/poll.js").Polled<import("api").PostMortemList>} */
  const { data } = usePoll(user && apiUrl("postmortems", { user, limit: 1 }), 15);
  const latest = data?.postmortems[0];
  return latest && now() - latest.time < DAY && html`<${Death} postmortem=${latest} />`;
}
