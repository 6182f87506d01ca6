// Users, jobs and places, as links to their pages.
import { jobKind, jobName } from "../lib/findings.js";
import { DASH, gpuList } from "../lib/format.js";
import { links } from "../lib/links.js";
import { useMe } from "../lib/session.js";
import { html } from "../lib/ui.js";
import { dotted } from "./layout.js";

/** @param {{name: string | null | undefined}} props */
export function User({ name }) {
  const me = useMe();
  if (!name) return DASH;
  return html`<a class="link" href=${links.user(name)}>${name}</a>${name === me && html` <span class="tag mine">You</span>`}`;
}

/** @param {{job: import("api").Job | null | undefined}} props */
export function JobLink({ job }) {
  if (!job) return DASH;
  return html`<a class="link" href=${links.job(job)} title="${jobKind(job)} ${job.id}">${jobName(job)}</a>`;
}

/** @param {{users: readonly string[], job: import("api").Job | null}} props */
export const Owner = ({ users, job }) =>
  dotted(...users.map((name) => html`<${User} name=${name} />`), job && html`<${JobLink} job=${job} />`);

/** @param {{alert: {kind: string, node: string, gpus: readonly number[]}}} props The hub itself has no page. */
export const AlertPlace = ({ alert }) =>
  alert.kind === "hub_overloaded" ? "The hub" : html`<${Place} node=${alert.node} gpus=${alert.gpus} />`;

/** @param {{node: string, gpus: readonly number[]}} props */
export function Place({ node, gpus }) {
  const href = gpus.length === 1 ? links.gpu(node, gpus[0]) : links.node(node);
  return html`<a class="link place" href=${href}>${node}${gpus.length > 0 && ` · ${gpuList(gpus)}`}</a>`;
}
