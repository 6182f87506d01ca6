import { apiUrl } from "../../lib/api.js";
import { jobName, titleOf } from "../../lib/findings.js";
import { counted } from "../../lib/format.js";
import { usePoll } from "../../lib/poll.js";
import { route, setQuery } from "../../lib/router.js";
import { html } from "../../lib/ui.js";
import { AlertTable } from "../../components/alert-table.js";
import { ActiveFilter, FilterBox } from "../../components/filter-box.js";
import { Choice, Section } from "../../components/layout.js";
import { Pager } from "../../components/pager.js";
import { Problems } from "../../components/problems.js";
import { Empty, loaded } from "../../components/states.js";
import { AlertsHead } from "./head.js";

// Only links set these, so each is shown as a button that removes it.
const LINKED_FILTERS = { node: "Node", user: "User", job: "Job", gpu: "GPU", kind: "Kind" };
const FILTERS = ["q", "severity", ...Object.keys(LINKED_FILTERS)];
const SEVERITIES = [
  ["", "All"],
  ["critical", "Critical"],
  ["warning", "Warning"],
  ["info", "Info"],
];
const PAGE_SIZE = 50;

/**
 * A link may name a GPU by its UUID and a job by its internal id. The alerts that it finds know their usual names.
 * @param {string} name @param {string} value @param {import("api").AlertView[]} alerts
 */
function shown(name, value, alerts = []) {
  if (name === "gpu") {
    const alert = alerts.find(({ gpu_uuids: uuids, mig_uuid: mig }) => uuids.includes(value) || mig === value);
    return alert?.gpus[Math.max(0, alert.gpu_uuids.indexOf(value))] ?? value;
  }
  const job = name === "job" && alerts.find((alert) => alert.job?.id === value)?.job;
  if (job && job.kind !== "slurm") return jobName(job);
  return name === "kind" ? titleOf(value) : value;
}

export function AlertsPage() {
  const { query } = route.use();
  const past = query.get("state") === "resolved";
  const filters = Object.fromEntries(FILTERS.map((name) => [name, query.get(name)]));
  const filtered = Object.values(filters).some(Boolean);
  /** @type {import("../../lib/poll.js").Polled<import("api").AlertPage>} */
  const polled = usePoll(
    apiUrl("alerts", { ...filters, state: past ? "resolved" : null, cursor: query.get("cursor"), limit: PAGE_SIZE }),
    past ? 15 : 3,
  );
  const linked = Object.entries(LINKED_FILTERS).map(([name, label]) => {
    const value = filters[name];
    return value && html`<${ActiveFilter} name=${name} text="${label} ${shown(name, value, polled.data?.alerts)}" />`;
  });
  const controls = html`
    ${linked}
    <${FilterBox} label="Filter alerts" value=${filters.q ?? ""} onChange=${(/** @type {string} */ q) => setQuery({ q, cursor: null })} />
    <${Choice} label="Severity" name="severity" value=${filters.severity ?? ""} options=${SEVERITIES} clear=${["cursor"]} />
  `;

  /** @param {import("api").AlertPage} page */
  function list({ alerts, next }) {
    if (alerts.length) return html`<${past ? AlertTable : Problems} alerts=${alerts} /><${Pager} next=${next} />`;
    const nothing = past ? "No alert has resolved yet" : "No alert is firing";
    return html`<${Empty} icon=${filtered ? "search" : "check"} title=${filtered ? "No alert matches" : nothing}>
      ${filtered && html`<a class="button" href=${past ? "alerts?state=resolved" : "alerts"}>Clear the filters</a>`}
    <//>`;
  }

  return html`
    <${AlertsHead} tab=${past ? "Past" : "Firing"} />
    <${Section} title=${past ? "Resolved" : polled.data ? counted(polled.data.firing_total, "alert") : "Firing"}
      note=${past ? "latest first" : "worst first"} actions=${controls}>
      ${loaded(polled, list)}
    <//>
  `;
}
