import { apiUrl } from "../lib/api.js";
import { folded, isNotice } from "../lib/findings.js";
import { counted } from "../lib/format.js";
import { usePoll } from "../lib/poll.js";
import { html } from "../lib/ui.js";
import { Section } from "./layout.js";
import { Problems } from "./problems.js";
import { Notice } from "./states.js";

const MAX_FETCHED = 500;

/**
 * The problems of one node, GPU, job or user. With none, it draws only the sentence `none`, if that is given.
 * @param {{filter?: import("../lib/router.js").Query, keep?: (alert: import("api").AlertView) => boolean, none?: string | false}} props
 */
export function FiringSection({ filter, keep = () => true, none }) {
  /** @type {import("../lib/poll.js").Polled<import("api").AlertPage>} */
  const { data } = usePoll(apiUrl("alerts", { ...filter, limit: MAX_FETCHED }), 5);
  const alerts = folded(data?.alerts.filter((alert) => keep(alert) && !isNotice(alert)) ?? []);
  if (data && !alerts.length && none) return html`<${Notice}>${none}<//>`;
  return (
    alerts.length > 0 &&
    html`<${Section} title=${counted(alerts.length, "problem")}><${Problems} alerts=${alerts} /><//>`
  );
}
