import { isNotice } from "../lib/findings.js";
import { counted } from "../lib/format.js";
import { links } from "../lib/links.js";
import { session } from "../lib/session.js";
import { html } from "../lib/ui.js";
import { Marked } from "./marked.js";
import { Notice } from "./states.js";

/**
 * What agents cannot see, said once however many nodes it is true of. A silence hides it.
 * @param {{page?: import("api").AlertPage}} props
 */
export function BlindSpots({ page }) {
  const alerts = page?.alerts.filter((alert) => isNotice(alert) && !alert.silenced && !alert.stale) ?? [];
  return [...new Set(alerts.map((alert) => alert.summary))].map((summary) => {
    const alike = alerts.filter((alert) => alert.summary === summary);
    const [{ id, kind, node, fix }] = alike;
    const isLone = session.get()?.role === "agent";
    const where = alike.length > 1 ? `${page?.next ? "at least " : ""}${counted(alike.length, "node")}` : node;
    const href = alike.length > 1 ? `alerts?kind=${kind}&severity=info` : links.alert(id);
    return html`<${Notice} key=${summary}>
      ${!isLone && `On ${where}: `}<${Marked} text="${summary} ${fix}" /> <a class="link" href=${href}>Details</a>
    <//>`;
  });
}
