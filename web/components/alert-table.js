// Alerts as a dense list, for looking one up rather than acting on it.
import { lasted, levelOf, titleOf } from "../lib/findings.js";
import { DASH, dateTime } from "../lib/format.js";
import { links } from "../lib/links.js";
import { html } from "../lib/ui.js";
import { Mark } from "./icons.js";
import { Section } from "./layout.js";
import { AlertPlace, User } from "./names.js";
import { AlertTags } from "./problems.js";
import { Table } from "./table.js";

/** @typedef {import("api").AlertView} AlertView */

/** @type {import("./table.js").Column<AlertView>[]} */
const COLUMNS = [
  {
    title: "Alert",
    class: "title",
    cell: (alert) => html`<span class="inline">
      <${Mark} level=${levelOf(alert)} /><a href=${links.alert(alert.id)}><strong>${titleOf(alert.kind)}</strong></a>
      <span class="inline minor"><${AlertTags} alert=${alert} /></span>
    </span>`,
  },
  { title: "Where", class: "name", cell: (alert) => html`<${AlertPlace} alert=${alert} />` },
  {
    title: "Owner",
    class: "name minor",
    cell: (alert) => (alert.users.length ? html`<${User} name=${alert.users[0]} />` : DASH),
  },
  {
    title: "Summary",
    class: "wide minor",
    cell: (alert) => html`<span title=${alert.summary}>${alert.summary}</span>`,
  },
  { title: "Started", numeric: true, cell: (alert) => dateTime(alert.started_at) },
  { title: "Lasted", class: "minor", numeric: true, cell: lasted },
];

/** @param {{alerts: AlertView[]}} props */
export const AlertTable = ({ alerts }) =>
  html`<${Table} label="Alerts" columns=${COLUMNS} rows=${alerts} rowKey=${(/** @type {AlertView} */ alert) => alert.id} />`;

/** @param {{alerts?: import("api").Alert[]}} props */
export const PastAlerts = ({ alerts = [] }) =>
  alerts.length > 0 && html`<${Section} title="Past alerts"><${AlertTable} alerts=${alerts} /><//>`;
