// How each destination is doing, and what it was sent.
import { apiUrl } from "../../lib/api.js";
import { DASH, dateTime, number, sentenceCase } from "../../lib/format.js";
import { links } from "../../lib/links.js";
import { usePoll } from "../../lib/poll.js";
import { html } from "../../lib/ui.js";
import { Mark } from "../../components/icons.js";
import { Section } from "../../components/layout.js";
import { Empty, Notice, loaded } from "../../components/states.js";
import { Table } from "../../components/table.js";
import { AlertsHead } from "./head.js";

/** @typedef {import("api").DestinationHealth} Destination */
/** @typedef {import("api").Message} Message */

/** @param {Destination} destination */
function standing({ last_error: error, refused, last_sent_at: sentAt }) {
  if (error) return { level: refused ? "critical" : "warning", text: error };
  return sentAt ? { level: "resolved", text: "Working" } : { level: "info", text: "Nothing sent yet" };
}

/** @type {import("../../components/table.js").Column<Destination>[]} */
const DESTINATIONS = [
  {
    title: "Destination",
    cell: (row) =>
      html`<span class="inline"><${Mark} level=${standing(row).level} /><strong>${row.name}</strong></span>`,
  },
  { title: "State", class: "wide wrap", cell: (row) => standing(row).text },
  { title: "Waiting", numeric: true, cell: (row) => number(row.queued) },
  { title: "Sent", class: "minor", numeric: true, cell: (row) => number(row.sent) },
  {
    title: "Last sent",
    class: "minor",
    numeric: true,
    cell: (row) => (row.last_sent_at ? dateTime(row.last_sent_at) : DASH),
  },
];

/** @type {import("../../components/table.js").Column<Message>[]} */
const MESSAGES = [
  {
    title: "Message",
    class: "wide wrap",
    cell: ({ text, error, alert_ids: ids }) => {
      const [heading, ...lines] = text.split("\n");
      return html`<details class="message">
        <summary>${heading}</summary>
        <p>${lines.join("\n").trim()}</p>
        ${error && html`<p class="text-critical">${error}</p>`}
        ${ids?.length === 1 && html`<a class="link" href=${links.alert(ids[0])}>Open the alert</a>`}
      </details>`;
    },
  },
  { title: "To", class: "minor", cell: (row) => row.destination },
  {
    title: "Outcome",
    cell: (row) =>
      html`<span class=${row.error ? "tag critical" : "tag"} title=${row.error}>${sentenceCase(row.status)}</span>`,
  },
  { title: "Time", class: "minor", numeric: true, cell: (row) => dateTime(row.time) },
];

/** @param {import("api").Notifications} report */
function content({ destinations, messages, preview, storage_error: storageError }) {
  return html`
    ${storageError && html`<${Notice} level="critical">Alerts cannot be saved: ${storageError}<//>`}
    ${preview && html`<${Notice}>Preview mode is on: messages are listed here, and not sent.<//>`}
    <${Section} title="Destinations">
      ${
        destinations.length
          ? html`<${Table} label="Destinations" columns=${DESTINATIONS} rows=${destinations} rowKey=${(/** @type {Destination} */ row) => row.name} />`
          : html`<${Empty} icon="silence" title="No destination is set up">
            <p>Alerts are shown here and sent nowhere. Set <code>GPUWATCH_SLACK_WEBHOOK</code>, or add Alertmanager or a
              webhook to the config file.</p>
          <//>`
      }
    <//>
    ${
      messages.length > 0 &&
      html`<${Section} title="Messages" note="latest first">
      <${Table} label="Messages" columns=${MESSAGES} rows=${messages} rowKey=${(/** @type {Message} */ row) => row.id} />
    <//>`
    }
  `;
}

export function DeliveryPage() {
  /** @type {import("../../lib/poll.js").Polled<import("api").Notifications>} */
  const polled = usePoll(apiUrl("notifications"), 5);
  return html`<${AlertsHead} tab="Delivery" />${loaded(polled, content)}`;
}
