// How each receiver is doing, and what it was sent.
import { useAction } from "../../lib/action.js";
import { apiUrl, refreshAll, request } from "../../lib/api.js";
import { DASH, dateTime, duration, number, sentenceCase } from "../../lib/format.js";
import { links } from "../../lib/links.js";
import { usePoll } from "../../lib/poll.js";
import { now, session } from "../../lib/session.js";
import { html } from "../../lib/ui.js";
import { Mark } from "../../components/icons.js";
import { Section, dotted } from "../../components/layout.js";
import { Empty, FormError, Notice, loaded } from "../../components/states.js";
import { Table } from "../../components/table.js";
import { AlertsHead } from "./head.js";

/** @typedef {import("api").DestinationHealth} Receiver */
/** @typedef {import("api").Message} Message */

/** @param {Receiver} receiver */
function healthOf({ last_error: error, refused, last_sent_at: sentAt }) {
  if (error) return { level: refused ? "critical" : "warning", text: error };
  return sentAt ? { level: "resolved", text: "Working" } : { level: "info", text: "Nothing sent yet" };
}

/** @param {{receiver: Receiver}} props */
function State({ receiver }) {
  const { run, busy, error } = useAction(async () => {
    await request(apiUrl(`receivers/${encodeURIComponent(receiver.name)}/retry`), { method: "POST" });
    refreshAll();
  });
  const { last_error: lastError, last_error_at: errorAt, next_attempt_at: nextAt } = receiver;
  const times = dotted(
    lastError && errorAt && `Failed ${dateTime(errorAt)}`,
    nextAt && `Next try in ${duration(Math.max(0, nextAt - now()))}`,
  );
  const action = nextAt ? "Retry" : "Clear";
  const retry = session.get()?.is_admin
    ? html`<button class="button small" aria-busy=${busy} onClick=${run}>${action}</button><${FormError} error=${error} />`
    : !session.get()?.user &&
      html`<a class="link note" href="login?next=alerts/delivery">Log in to ${action.toLowerCase()}</a>`;
  return html`${healthOf(receiver).text}<p class="note">${times}</p>${(nextAt || lastError) && retry}`;
}

/** @type {import("../../components/table.js").Column<Receiver>[]} */
const RECEIVERS = [
  {
    title: "Receiver",
    cell: (row) =>
      html`<span class="inline"><${Mark} level=${healthOf(row).level} /><strong>${row.name}</strong></span>`,
  },
  { title: "State", class: "wide wrap", cell: (row) => html`<${State} receiver=${row} />` },
  { title: "Waiting", numeric: true, cell: (row) => number(row.queued) },
  { title: "Sent since start", class: "minor", numeric: true, cell: (row) => number(row.sent) },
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
  { title: "To", class: "minor", cell: (row) => dotted(row.destination, row.recipient) },
  {
    title: "Outcome",
    cell: (row) =>
      html`<span class=${row.error ? "tag critical" : "tag"} title=${row.error}>${sentenceCase(row.status)}</span>`,
  },
  { title: "Time", class: "minor", numeric: true, cell: (row) => dateTime(row.time) },
];

/** @param {import("api").Notifications} report */
function content({ destinations: receivers, messages, preview, storage_error: storageError }) {
  return html`
    ${storageError && html`<${Notice} level="critical">Alerts cannot be saved: ${storageError}<//>`}
    ${preview && html`<${Notice}>Preview mode is on: messages are listed here, and not sent.<//>`}
    <${Section} title="Receivers">
      ${
        receivers.length
          ? html`<${Table} label="Receivers" columns=${RECEIVERS} rows=${receivers} rowKey=${(/** @type {Receiver} */ row) => row.name} />`
          : html`<${Empty} icon="silence" title="No receiver is set up">
            <p>Alerts are shown here and sent nowhere. Set <code>GPUWATCH_SLACK_WEBHOOK</code>, or add e-mail,
              Alertmanager or a webhook to the config file.</p>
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
