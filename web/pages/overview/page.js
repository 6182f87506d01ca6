// The first page: the firing problems, the cluster's totals, and its nodes with their free GPUs.
import { apiUrl } from "../../lib/api.js";
import { concerns, folded, problemsOnly } from "../../lib/findings.js";
import { DASH, counted, number, percent, size, totalPower } from "../../lib/format.js";
import { links } from "../../lib/links.js";
import { usePoll } from "../../lib/poll.js";
import { queryString, route } from "../../lib/router.js";
import { session, useMe } from "../../lib/session.js";
import { classes, html, useRef } from "../../lib/ui.js";
import { ActiveFilter } from "../../components/filter-box.js";
import { BlindSpots } from "../../components/blind-spots.js";
import { Icon, Mark } from "../../components/icons.js";
import { Choice, Stats, Section, dotted, useTitle } from "../../components/layout.js";
import { NotReady } from "../../components/not-ready.js";
import { RecentFailure } from "../../components/postmortems.js";
import { Problems } from "../../components/problems.js";
import { Empty, loaded } from "../../components/states.js";
import { LoneNode } from "./lone-node.js";
import { Matches } from "./matches.js";
import { Nodes } from "./nodes.js";
import { RecordedAlerts } from "./recorded.js";

/** @typedef {import("api").Overview} Overview */
/** @typedef {import("api").AlertView} AlertView */

const MAX_PROBLEMS_SHOWN = 8;
// A column for so few problems would stand empty beside a heat map, so they go above it.
const MAX_PROBLEMS_ABOVE_HEAT_MAP = 2;
const MAX_PROBLEMS_FETCHED = 200;
// A heat map's answer can be megabytes, and its nodes report only this often.
const HEAT_MAP_SECONDS = 10;

/** @param {{totals: import("api").Totals}} props */
function Totals({ totals }) {
  const { gpus_by_state: states, memory_used: used, memory_total: total, power_watts: power } = totals;
  const troubles = [
    totals.nodes_down && `${counted(totals.nodes_down, "node")} down`,
    states.faulty && `${number(states.faulty)} faulty`,
  ].filter(Boolean);
  /** @type {import("../../components/layout.js").Stat[]} */
  const stats = [
    { label: "GPUs", value: number(totals.gpus), note: troubles.join(", ") || `on ${counted(totals.nodes, "node")}` },
    {
      label: "Free",
      value: number(states.unknown && states.unknown === totals.gpus ? null : states.free),
      tone: states.free > 0 && "text-good",
      note: [
        states.unknown < totals.gpus && `${number(states.in_use)} in use`,
        states.unknown && `${number(states.unknown)} unknown`,
      ]
        .filter(Boolean)
        .join(", "),
    },
    {
      label: "Utilization",
      value: percent(totals.utilization),
      note: (totals.users > 0 || totals.utilization != null) && counted(totals.users, "user"),
    },
    {
      label: "Memory",
      value: total && used != null ? percent((100 * used) / total) : DASH,
      note: total && `${size(used)} of ${size(total)}`,
    },
    { label: "Power", value: totalPower(power), note: "drawn by GPUs" },
  ];
  return html`<${Stats} stats=${stats} />`;
}

/** @param {{list: import("api").AlertPage, search: string, free: number}} props */
function ProblemList({ list, search, free }) {
  const me = useMe();
  const onlyMine = Boolean(me) && route.use().query.get("whose") === "mine";
  const problems = folded(list.alerts);
  const mine = problems.filter((problem) => concerns(problem, me));
  const chosen = onlyMine ? mine : problems;
  const critical = problems.filter((problem) => problem.severity === "critical").length;
  const options = [
    ["", "All"],
    ["mine", `Yours: ${mine.length}`],
  ];
  const actions = html`
    ${me && html`<${Choice} label="Whose problems" name="whose" value=${onlyMine ? "mine" : ""} options=${options} />`}
    ${
      free > 0 &&
      html`<button class="button small jump" onClick=${() => document.querySelector(".cluster")?.scrollIntoView()}>
      ${counted(free, "free GPU")}<${Icon} name="down" />
    </button>`
    }
  `;
  const everyone = `alerts${queryString({ q: search })}`;

  return html`<${Section} title=${list.next ? counted(list.firing_total, "alert") : counted(problems.length, "problem")}
    note=${problems.length > 1 && dotted(critical > 0 && !list.next && `${critical} critical`, "worst first")}
    actions=${actions}>
    ${
      chosen.length
        ? html`<${Problems} alerts=${chosen.slice(0, MAX_PROBLEMS_SHOWN)} />`
        : html`<${Empty} icon="check" title=${list.next ? "None of the worst is yours" : "None of them is yours"} />`
    }
    ${
      (chosen.length > MAX_PROBLEMS_SHOWN || list.next) &&
      html`<a class="button" href=${onlyMine ? links.user(me) : everyone}>See them all</a>`
    }
  <//>`;
}

/** @param {{overview: Overview, search: string}} props */
function AllClear({ overview, search }) {
  // Without current readings, an empty list of alerts does not mean that all is well.
  if (!overview.totals.gpus || session.get()?.not_ready) return null;
  const { unknown } = overview.totals.gpus_by_state;
  let allClear = session.get()?.mode === "replay" ? "No alert is firing at the end" : "Nothing is wrong";
  if (unknown)
    allClear = `Nothing is known to be wrong, but ${counted(unknown, "GPU")} ${unknown > 1 ? "are" : "is"} not reporting`;
  if (!session.get()?.has_readings) allClear = "No node is reporting, so nothing is known";
  return html`<div class="all-clear panel">
    <${Mark} level=${search || unknown ? "info" : "resolved"} />
    <h2>${search ? `No problem mentions “${search.trim()}”` : allClear}</h2>
    <a class="link note" href="alerts${queryString({ state: "resolved", q: search })}">Past alerts</a>
  </div>`;
}

/** @param {{overview: Overview}} props */
function NoGpus({ overview }) {
  if (session.get()?.role === "hub") {
    const hub = document.baseURI.replace(/\/$/, "");
    return html`<${Empty} icon="chip" title="No node has reported yet">
      <p>Start an agent on each GPU node, with <code>GPUWATCH_INGEST_TOKEN</code> set as on this hub. If it is not set
        here, the token is the file <code>ingest-token</code> in the hub's data folder.</p>
      <code>gpuwatch agent --hub ${hub}</code>
    <//>`;
  }
  const problem = overview.nodes[0]?.problem;
  if (session.get()?.mode === "replay") {
    return html`<${Empty} icon="chip" title="No GPU can be read at the end of the recording">
        ${problem && html`<p>${problem}</p>`}
        <a class="button" href=${links.node(overview.nodes[0]?.name ?? "")}>See the node's history</a>
      <//>
      <${RecordedAlerts} />`;
  }
  if (!problem) return html`<${Empty} icon="chip" title="Waiting for the first sample" />`;
  return html`<${Empty} icon="chip" title="No GPU can be read">
    <p>${problem}</p>
    <p>The agent keeps trying, and picks the GPUs up as soon as they appear. <code>gpuwatch doctor</code> checks the
      driver, and <code>gpuwatch demo</code> shows a simulated cluster.</p>
  <//>`;
}

export function OverviewPage() {
  useTitle("Overview");
  const me = useMe();
  const { query } = route.use();
  const search = query.get("q") ?? "";
  // Only a link or a bookmark sets this filter, so it is shown as a button that removes it.
  const model = query.get("model");
  const filters = {
    q: search,
    model,
    free_model: query.get("free_model"),
    alert: query.get("show") === "problems" ? "any" : null,
  };
  const isLarge = useRef(false);
  /** @type {import("../../lib/poll.js").Polled<Overview>} */
  const cluster = usePoll(apiUrl("overview", filters), () => (isLarge.current ? HEAT_MAP_SECONDS : 3));
  /** @type {import("../../lib/poll.js").Polled<import("api").AlertPage>} */
  const firing = usePoll(apiUrl("alerts", { q: search, limit: MAX_PROBLEMS_FETCHED }));
  isLarge.current = Boolean(cluster.data?.compact);

  // Both answers decide the layout, so neither is drawn alone.
  const both = cluster.data && firing.data && { overview: cluster.data, list: problemsOnly(firing.data) };
  const content = loaded({ data: both, error: cluster.error ?? firing.error }, ({ overview, list }) => {
    const isEmpty =
      !overview.models.length && !overview.totals.gpus && (session.get()?.role === "agent" || !overview.nodes.length);
    const lone = session.get()?.role === "agent" && overview.nodes[0];
    const isSplit = folded(list.alerts).length > (overview.compact ? MAX_PROBLEMS_ABOVE_HEAT_MAP : 0);
    return html`${!isEmpty && html`<${NotReady} />`}
    <${BlindSpots} page=${firing.data} />
    <div class=${classes("overview", isSplit && !lone && !isEmpty && "split")}>
      ${
        list.alerts.length
          ? html`<${ProblemList} list=${list} search=${search} free=${overview.totals.gpus_by_state.free} />`
          : html`<${AllClear} overview=${overview} search=${search} />`
      }
      ${
        isEmpty
          ? html`<${NoGpus} overview=${overview} />`
          : html`<div class="stack cluster">
            ${session.get()?.mode === "replay" && html`<${RecordedAlerts} />`}
            <${Section} title=${Object.values(filters).some(Boolean) ? "Totals of the matching nodes" : "Totals"}
              actions=${model && html`<${ActiveFilter} name="model" text="Model ${model}" />`}>
              <${Totals} totals=${overview.totals} />
            <//>
            ${lone ? html`<${LoneNode} name=${lone.name} />` : html`<${Nodes} overview=${overview} />`}
          </div>`
      }
    </div>`;
  });
  return html`<h1 class="spoken">Overview</h1><${RecentFailure} user=${me} /><${Matches} search=${search} />${content}`;
}
