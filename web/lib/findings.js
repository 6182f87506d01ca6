// What the pages say about a finding, beyond its own sentences.
import { counted, duration, sentenceCase, size } from "./format.js";
import { now, session } from "./session.js";

/** @typedef {import("api").Alert} Alert */
/** @typedef {import("api").AlertView & {others?: number}} Problem `others` counts the alerts folded into it */

/** @type {(kind: string) => import("api").Kind} */
const traitsOf = (kind) => session.get()?.kinds[kind] ?? { title: sentenceCase(kind) };

/** @param {string} kind */
export const titleOf = (kind) => traitsOf(kind).title;

/** @param {string} kind */
export const chartsOf = (kind) => traitsOf(kind).charts ?? ["memory"];

/** @param {{kind: string}} finding */
export const isMisplaced = ({ kind }) => Boolean(traitsOf(kind).misplaced_label);

/** Whether it only says how gpuwatch was set up, as without root. @param {Alert} alert */
export const isNotice = ({ kind, severity }) => severity === "info" && Boolean(traitsOf(kind).notice_at_info);

/**
 * The page without notices and the alerts that only a GPU's tile shows. The server lists those last, so once one
 * appears, no later page has a problem.
 * @param {import("api").AlertPage} page
 */
export function problemsOnly(page) {
  const alerts = page.alerts.filter((alert) => !isNotice(alert) && !traitsOf(alert.kind).tile_only);
  return alerts.length < page.alerts.length ? { alerts, next: null, firing_total: alerts.length } : page;
}

/** @type {(node: import("api").NodeDetail, uuid: string, pid: number) => Alert | undefined} */
export const misplacement = (node, uuid, pid) =>
  node.alerts.find((alert) => isMisplaced(alert) && alert.gpu_uuids.includes(uuid) && alert.pids.includes(pid));

/** @param {Alert} alert */
export const misplacedWord = (alert) => traitsOf(alert.kind).misplaced_label ?? "";

/** @param {Alert} alert */
export const lasted = (alert) => duration((alert.state === "firing" ? now() : alert.time) - alert.started_at);

/** @param {{state: string, severity: string}} alert */
export const levelOf = (alert) => (alert.state === "resolved" ? "resolved" : alert.severity);

/** @param {Alert} alert */
export const usersAtRisk = (alert) => [...new Set(alert.at_risk?.flatMap(({ user }) => user ?? []))];

/** @type {(alert: Alert, user: string) => boolean} */
export const concerns = (alert, user) => alert.users.includes(user) || usersAtRisk(alert).includes(user);

/**
 * Whether the server lets a user who is no admin silence it. A test keeps the two in step.
 * @type {(alert: Alert, user: string) => boolean}
 */
export const belongsTo = ({ users, kind }, user) =>
  users.length === 1 && users[0] === user && !traitsOf(kind).about_machine;

/** @param {Alert} alert */
export function costOf(alert) {
  const costs = [];
  if (alert.eta_seconds != null && alert.state === "firing") {
    const left = alert.observed_at + alert.eta_seconds - now();
    const when = left < 30 ? "at any moment" : `in about ${duration(left)}`;
    costs.push(alert.severity === "info" ? `Out of memory ${when}, if it goes on` : `Out of memory ${when}`);
  }
  const gpuCost = traitsOf(alert.kind).gpu_cost;
  if (gpuCost && (alert.nodes?.length ?? 0) > 1) {
    // `gpus` are only those of the rank at fault, while the whole job waits.
    costs.push(`GPUs on ${counted(alert.nodes?.length ?? 0, "node")} ${gpuCost}`);
  } else if (gpuCost && alert.gpus.length) {
    costs.push(`${counted(alert.gpus.length, "GPU")} ${gpuCost}`);
  } else if (alert.wasted_bytes) {
    costs.push(`${size(alert.wasted_bytes)} wasted`);
  }
  if (alert.at_risk?.length) {
    const users = usersAtRisk(alert);
    // A folded problem lists a job once for each of its GPUs.
    const jobs = new Set(alert.at_risk.map(({ user, job }) => job?.id ?? user)).size;
    costs.push(
      `${users.length === 1 ? `${users[0]}'s job` : counted(jobs, "job")} ${hitsJobs(alert) ? "hit" : "at risk"}`,
    );
  }
  return costs.join(", ");
}

/** @type {Record<string, string>} */
const JOB_KINDS = {
  slurm: "Slurm job",
  slurm_claim: "Unconfirmed Slurm job",
  kubernetes: "Pod",
  docker: "Docker container",
  podman: "Podman container",
  process: "Process",
};

/** @param {import("api").Job} job */
export const jobKind = (job) => JOB_KINDS[job.kind] ?? `${job.kind} job`;

/** @param {import("api").Job} job */
export const jobName = (job) => job.pod ?? job.name ?? job.container ?? job.id;

/**
 * One job's alerts of one kind on several of a node's GPUs are one problem to a reader. The first stands for them all.
 * The hub's alert about a whole job stands for those that the job's nodes raised.
 * @param {import("api").AlertView[]} alerts
 * @returns {Problem[]}
 */
export function folded(alerts) {
  /** @type {Map<string, Problem>} */
  const problems = new Map();
  const fromHub = alerts.filter((alert) => alert.source === "hub" && alert.job);
  for (const alert of alerts) {
    if (alert.source !== "hub" && alert.inhibited && fromHub.some((whole) => isPartOf(alert, whole))) continue;
    const { job, kind, node, severity, silenced, source } = alert;
    const key = job ? JSON.stringify([job.id, kind, node, severity, silenced, source]) : alert.id;
    const first = problems.get(key);
    problems.set(key, first ? joined(first, alert) : alert);
  }
  return [...problems.values()];
}

/** @type {(part: Alert, whole: Alert) => boolean} */
const isPartOf = (part, whole) =>
  part.kind === whole.kind &&
  Boolean(whole.nodes?.includes(part.node)) &&
  (part.job?.group ?? part.job?.id) === (whole.job?.group ?? whole.job?.id);

/** @type {(first: Problem, other: Alert) => Problem} */
const joined = (first, other) => ({
  ...first,
  others: (first.others ?? 0) + 1,
  gpus: [...new Set([...first.gpus, ...other.gpus])],
  wasted_bytes: (first.wasted_bytes ?? 0) + (other.wasted_bytes ?? 0),
  at_risk: [...(first.at_risk ?? []), ...(other.at_risk ?? [])],
});

/** Whether its `at_risk` lists jobs that it has already harmed. @param {{kind: string}} alert */
export const hitsJobs = ({ kind }) => Boolean(traitsOf(kind).hits_jobs);
