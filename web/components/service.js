// Whether a node is fit for jobs, and who has taken it out of service.
import { capitalized, dateTime } from "../lib/format.js";
import { html } from "../lib/ui.js";
import { Notice } from "./states.js";

/** @typedef {import("api").NodeSummary} NodeSummary */
/** @typedef {{level: string, label: string, title: string, text?: string | null}} Status */

const SCHEDULERS = { slurm: "Slurm", kubernetes: "Kubernetes" };

/**
 * What there is to say about the node, the most pressing first. `label` is for a list, and `title` for its page.
 * @param {NodeSummary} node
 */
export function statusesOf({ verdict, maintenance, scheduler_drain: drain }) {
  /** @type {Status[]} */
  const statuses = [];
  if (verdict?.health === "drain" || verdict?.health === "degraded") {
    const [isUnfit, action] = [verdict.health === "drain", verdict.next_action];
    const label = isUnfit ? (drain ? `Next: ${action}` : "To be drained") : "Degraded";
    const title = `${isUnfit && drain ? "Unfit for jobs" : label}. Next: ${action}.`;
    statuses.push({ level: isUnfit ? "critical" : "warning", label, title, text: verdict.reason });
  }
  if (maintenance) {
    const isPlanned = maintenance.state === "planned";
    const label = isPlanned ? "Maintenance planned" : "In maintenance";
    const title = `${label} ${isPlanned ? `from ${dateTime(maintenance.starts_at)} ` : ""}until ${dateTime(maintenance.ends_at)}.`;
    statuses.push({ level: "info", label, title, text: `${maintenance.reason} (${maintenance.author})` });
  }
  if (drain) {
    const label = `${capitalized(drain.state)} in ${SCHEDULERS[drain.scheduler]}`;
    // When gpuwatch-healthcheck drained the node, the scheduler's reason only repeats the verdict.
    const repeats = verdict?.reason && drain.reason?.includes(verdict.reason);
    statuses.push({ level: "info", label, title: `${label}.`, text: repeats ? null : drain.reason });
  }
  return statuses;
}

/** @param {{node: NodeSummary}} props */
export const NodeService = ({ node }) =>
  statusesOf(node).map(
    ({ level, title, text }) => html`<${Notice} level=${level}><strong>${title}</strong> ${text}<//>`,
  );

/** @param {{node: NodeSummary}} props */
export const ServiceBadges = ({ node }) =>
  statusesOf(node).map(
    ({ level, label, title, text }) =>
      html`<span class="note text-${level}" title="${title} ${text ?? ""}">${label}</span>`,
  );
