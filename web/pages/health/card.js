// One card's whole record.
import { apiUrl } from "../../lib/api.js";
import { DASH, cardName, gpuList, duration, number } from "../../lib/format.js";
import { links } from "../../lib/links.js";
import { usePoll } from "../../lib/poll.js";
import { html } from "../../lib/ui.js";
import { Icon, Mark } from "../../components/icons.js";
import { PageHead, Section, dotted } from "../../components/layout.js";
import { Place } from "../../components/names.js";
import { Empty, Notice, loaded } from "../../components/states.js";
import { Table } from "../../components/table.js";
import { Reason, VerdictTag, dateTimeInAnyYear, lastLocation } from "./parts.js";

/** @typedef {import("api").CardFault} CardFault */
/** @typedef {import("api").CardLocation} CardLocation */
/** @typedef {import("api").FaultPattern} FaultPattern */
/** @typedef {[name: string, value: string]} Fact */

const MAX_JOBS_NAMED = 2;

/** @type {import("../../components/table.js").Column<FaultPattern>[]} */
const PATTERN_COLUMNS = [
  {
    title: "Symptom",
    class: "wide",
    cell: (pattern) =>
      html`<span class="inline"><${Mark} level=${pattern.severity} /><strong>${pattern.title}</strong></span>`,
  },
  { title: "Times", numeric: true, cell: (pattern) => number(pattern.count) },
  { title: "First", class: "minor", numeric: true, cell: (pattern) => dateTimeInAnyYear(pattern.first_at) },
  { title: "Last", numeric: true, cell: (pattern) => dateTimeInAnyYear(pattern.last_at) },
];

/** @param {CardFault} fault A fault is kept far longer than its alert, so only one that is not over links there. */
const faultText = (fault) =>
  fault.ended_at == null
    ? html`<a class="link" href=${links.alert(fault.alert_id)}>${fault.summary}</a>`
    : html`<span title=${fault.evidence.join("\n")}>${fault.summary}</span>`;

/** @param {CardFault} fault */
function jobsHit({ jobs = [] }) {
  if (!jobs.length) return DASH;
  const named = jobs
    .slice(0, MAX_JOBS_NAMED)
    .map((job) => html`<a class="link" href=${links.job(job)} title=${job.user}>${job.id}</a>`);
  return dotted(...named, jobs.length > MAX_JOBS_NAMED && `${jobs.length - MAX_JOBS_NAMED} more`);
}

/** @type {import("../../components/table.js").Column<CardFault>[]} */
const FAULT_COLUMNS = [
  {
    title: "Started",
    cell: (fault) =>
      html`<span class="inline"><${Mark} level=${fault.severity} />${dateTimeInAnyYear(fault.started_at)}</span>`,
  },
  { title: "Fault", class: "wide wrap", cell: faultText },
  { title: "Node", class: "name minor", cell: (fault) => html`<span class="place">${fault.node}</span>` },
  { title: "Jobs hit", class: "name minor", cell: jobsHit },
  {
    title: "Lasted",
    class: "minor",
    numeric: true,
    cell: (fault) => (fault.ended_at == null ? "Not over" : duration(fault.ended_at - fault.started_at)),
  },
];

/** @type {import("../../components/table.js").Column<CardLocation>[]} */
const LOCATION_COLUMNS = [
  {
    title: "Where",
    class: "wide",
    cell: (location) => html`<span class="place">${dotted(location.node, gpuList([location.gpu]))}</span>`,
  },
  { title: "Slot", class: "minor", cell: (location) => location.slot ?? DASH },
  {
    title: "PCI address",
    class: "minor",
    cell: (location) => html`<span class="mono">${location.pci_bus_id ?? DASH}</span>`,
  },
  { title: "First seen", class: "minor", numeric: true, cell: (location) => dateTimeInAnyYear(location.first_seen) },
  { title: "Last seen", numeric: true, cell: (location) => dateTimeInAnyYear(location.last_seen) },
];

/** @type {import("../../components/table.js").Column<Fact>[]} */
const FACT_COLUMNS = [
  { title: "Field", class: "wide wrap", cell: ([name]) => name },
  { title: "Value", numeric: true, cell: ([, value]) => value },
];

/** @param {{card: import("api").CardHistory, counterTitles: Record<string, string>}} props */
function CardRecord({ card, counterTitles }) {
  const { verdict, counters = {} } = card;
  const identity = {
    "Serial number": card.serial,
    "Part number": card.part_number,
    VBIOS: card.vbios_version,
    Driver: card.driver_version,
  };
  const facts = [
    ...Object.entries(identity).map(([name, value]) => [name, value ?? DASH]),
    ...Object.entries(counterTitles).flatMap(([name, title]) => {
      const value = counters[name];
      return value == null ? [] : [[title, typeof value === "number" ? number(value) : value ? "Yes" : "No"]];
    }),
  ];
  const { node, gpu } = lastLocation(card);
  const about = dotted(
    cardName(card.name),
    verdict ? html`<${Place} node=${node} gpus=${[gpu]} />` : `No longer in ${node}`,
    html`<span class="mono note">${card.uuid}</span>`,
  );
  return html`
    <${PageHead} title="Card ${card.serial ?? card.uuid.slice(0, 12)}" trail=${[["Health", "health"]]} about=${about}>
      <a class="button" href=${apiUrl(`cards/${encodeURIComponent(card.uuid)}`, { format: "text" })} download>
        <${Icon} name="download" />Record for an RMA
      </a>
    <//>
    ${
      verdict?.next_action &&
      html`<${Notice} level=${verdict.health === "drain" ? "critical" : "warning"}>
      <${VerdictTag} verdict=${verdict} /> <${Reason} verdict=${verdict} />
    <//>`
    }
    <div class="with-aside"><div class="stack">
    ${
      card.patterns.length
        ? html`<${Section} title="Symptoms">
            <${Table} label="Symptoms" columns=${PATTERN_COLUMNS} rows=${card.patterns} rowKey=${(/** @type {FaultPattern} */ row) => row.symptom} />
          <//>
          <${Section} title="Faults" note="latest first">
            <${Table} label="Faults" columns=${FAULT_COLUMNS} rows=${card.faults} rowKey=${(/** @type {CardFault} */ row) => row.alert_id} />
          <//>`
        : html`<${Empty} icon="check" title="No fault is on record" />`
    }
    <${Section} title="Where it has been">
      <${Table} label="Locations" columns=${LOCATION_COLUMNS} rows=${card.locations}
        rowKey=${(/** @type {CardLocation} */ row) => `${row.node} ${row.first_seen}`} />
    <//>
    </div>
    <${Section} title="Identity and lifetime counters">
      <${Table} label="Identity and lifetime counters" columns=${FACT_COLUMNS} rows=${facts} rowKey=${(/** @type {Fact} */ row) => row[0]} />
    <//>
    </div>
  `;
}

/** @param {{name: string}} props A serial number or a UUID. */
export function CardPage({ name }) {
  /** @type {import("../../lib/poll.js").Polled<import("api").CardMatches>} */
  const polled = usePoll(apiUrl(`cards/${encodeURIComponent(name)}`), 10);
  return loaded(
    polled,
    ({ cards, counter_titles: titles }) =>
      cards.map((card) => html`<${CardRecord} key=${card.uuid} card=${card} counterTitles=${titles} />`),
    { page: true },
  );
}
