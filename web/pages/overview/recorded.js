import { apiUrl } from "../../lib/api.js";
import { usePoll } from "../../lib/poll.js";
import { html } from "../../lib/ui.js";
import { AlertTable } from "../../components/alert-table.js";
import { Section } from "../../components/layout.js";
import { PostMortemSection } from "../../components/postmortems.js";

/** A replay shows its last snapshot, by which time the recorded incident is often over. */
export function RecordedAlerts() {
  /** @type {import("../../lib/poll.js").Polled<import("api").AlertPage>} */
  const { data } = usePoll(apiUrl("alerts", { state: "resolved" }), Infinity);
  const alerts = data?.alerts ?? [];
  return html`
    <${PostMortemSection} filter=${{}} />
    ${alerts.length > 0 && html`<${Section} title="Earlier in the recording"><${AlertTable} alerts=${alerts} /><//>`}
  `;
}
