import { apiUrl } from "../../lib/api.js";
import { usePoll } from "../../lib/poll.js";
import { queryString } from "../../lib/router.js";
import { html } from "../../lib/ui.js";
import { AlertTable } from "../../components/alert-table.js";
import { Section } from "../../components/layout.js";
import { PostMortemSection } from "../../components/postmortems.js";

/** A replay shows its last snapshot, by which time the recorded incident is often over. */
export function RecordedAlerts() {
  /** @type {import("../../lib/poll.js").Polled<import("api").AlertPage>} */
  const { data } = usePoll(apiUrl("alerts", { state: "resolved" }), Infinity);
  const alerts = data?.alerts ?? [];
  const earlier =
    data?.next &&
    html`<a class="button small" href="alerts${queryString({ state: "resolved", cursor: data.next })}">Earlier alerts</a>`;
  return html`
    <${PostMortemSection} filter=${{}} />
    ${
      alerts.length > 0 &&
      html`<${Section} title="Earlier in the recording" note=${earlier && `only the latest ${alerts.length}`} actions=${earlier}>
        <${AlertTable} alerts=${alerts} />
      <//>`
    }
  `;
}
