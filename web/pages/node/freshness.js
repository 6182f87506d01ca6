import { counted, dateTime, duration } from "../../lib/format.js";
import { html } from "../../lib/ui.js";
import { Fix } from "../../components/finding.js";
import { Notice } from "../../components/states.js";

/**
 * Says why a node's readings, or some of them, are missing.
 * @param {{node: import("api").NodeDetail}} props
 */
export function Freshness({ node }) {
  if (!node.up) {
    const since = node.last_seen
      ? ` for ${duration(node.now - node.last_seen)}, since ${dateTime(node.last_seen)}`
      : "";
    return html`<${Notice} level="critical">
      <strong>This node has not reported${since}.</strong> What its GPUs are doing is unknown.
    <//>`;
  }
  if (node.problem) return html`<${Notice} level="warning"><strong>No GPU can be read.</strong> ${node.problem}<//>`;
  if (!node.report) return html`<${Notice}>Waiting for this node's next report.<//>`;
  const { trimmed, omitted_alerts: omitted } = node.report;
  return [
    ...(node.blind_spots ?? []).map((spot) => html`<${Notice}>${spot.summary}<${Fix} text=${spot.fix} /><//>`),
    trimmed &&
      html`<${Notice}>
        This node's report was trimmed to fit its push to the hub, so some processes are not listed here. Its agent's
        own page lists them all.
      <//>`,
    Boolean(omitted) &&
      html`<${Notice}>
        Not listed: ${counted(omitted ?? 0, "more finding")} for users who already have many alerts of the same kind.
      <//>`,
  ];
}
