// The nodes to drain, and the cards by their faults.
import { apiUrl } from "../../lib/api.js";
import { DASH, cardName, counted, number } from "../../lib/format.js";
import { links } from "../../lib/links.js";
import { usePoll } from "../../lib/poll.js";
import { route, setQuery } from "../../lib/router.js";
import { html, useState } from "../../lib/ui.js";
import { FilterBox } from "../../components/filter-box.js";
import { Choice, PageHead, Section, Stats } from "../../components/layout.js";
import { Place } from "../../components/names.js";
import { Pager } from "../../components/pager.js";
import { ServiceBadges } from "../../components/service.js";
import { Empty, loaded } from "../../components/states.js";
import { Table } from "../../components/table.js";
import { Reason, VerdictTag, dateInAnyYear, lastLocation, patternText } from "./parts.js";

/** @typedef {import("api").UnhealthyNode} UnhealthyNode */
/** @typedef {import("api").CardSummary} CardSummary */

const PAGE_SIZE = 50;
/** More nodes than this wait behind a button, so that the cards stay within reach. */
const NODES_AT_FIRST = 10;
const SHOWN = [
  ["", "With faults"],
  ["all", "All"],
];

/** @param {UnhealthyNode} node */
function service({ scheduler_drain: drain, maintenance, verdict }) {
  const inService = !drain && maintenance?.state !== "active";
  return html`<span class="inline">
    ${inService && html`<span class="note">${verdict.health === "drain" ? "Not drained" : "In service"}</span>`}
    <${ServiceBadges} node=${{ scheduler_drain: drain, maintenance }} />
  </span>`;
}

/** @type {import("../../components/table.js").Column<UnhealthyNode>[]} */
const NODE_COLUMNS = [
  {
    title: "Node",
    class: "name",
    cell: (node) => html`<a class="link place" href=${links.node(node.name)}><strong>${node.name}</strong></a>`,
  },
  { title: "Next", cell: (node) => html`<${VerdictTag} verdict=${node.verdict} />` },
  { title: "Reason", class: "wide wrap", cell: (node) => html`<${Reason} verdict=${node.verdict} />` },
  { title: "Jobs", class: "minor", numeric: true, cell: (node) => number(node.jobs) },
  { title: "State", class: "minor", cell: service },
];

/** @type {import("../../components/table.js").Column<CardSummary>[]} */
const CARD_COLUMNS = [
  {
    title: "Card",
    cell: (card) =>
      html`<a class="link mono" href=${links.card(card.uuid)} title=${card.uuid}>${card.serial ?? card.uuid.slice(0, 12)}</a>`,
  },
  { title: "Model", class: "minor", cell: (card) => cardName(card.name) },
  {
    title: "Where",
    class: "name minor",
    cell: (card) => html`<${Place} node=${lastLocation(card).node} gpus=${[lastLocation(card).gpu]} />`,
  },
  { title: "Now", cell: (card) => html`<${VerdictTag} verdict=${card.verdict} />` },
  { title: "Faults", class: "wide wrap", cell: (card) => card.patterns.map(patternText).join(", ") || DASH },
  {
    title: "Last fault",
    class: "minor",
    numeric: true,
    cell: ({ patterns }) => (patterns.length ? dateInAnyYear(Math.max(...patterns.map((each) => each.last_at))) : DASH),
  },
];

/** @param {{title: string, note: string, nodes: UnhealthyNode[]}} props */
function Nodes({ title, note, nodes }) {
  const [showsAll, setShowsAll] = useState(false);
  const rows = showsAll ? nodes : nodes.slice(0, NODES_AT_FIRST);
  return html`<${Section} title=${title} note=${note}>
    <${Table} label=${title} columns=${NODE_COLUMNS} rows=${rows} rowKey=${(/** @type {UnhealthyNode} */ node) => node.name} />
    ${
      rows.length < nodes.length &&
      html`<div class="actions"><button class="button" onClick=${() => setShowsAll(true)}>Show all ${number(nodes.length)}</button></div>`
    }
  <//>`;
}

/** @param {{list: import("api").CardList, q: string, show: string}} props */
function Cards({ list, q, show }) {
  const controls = html`
    <${FilterBox} label="Find a card" value=${q} onChange=${(/** @type {string} */ typed) => setQuery({ q: typed, cursor: null })} />
    <${Choice} label="Cards to show" name="show" value=${show} options=${SHOWN} clear=${["cursor"]} />
  `;
  const nothing = q ? "No card matches" : list.total ? "No card has a fault on record" : "No card has been seen yet";
  return html`<${Section} title="Cards" note="worst first" actions=${controls}>
    ${
      list.cards.length
        ? html`<${Table} label="Cards" columns=${CARD_COLUMNS} rows=${list.cards} rowKey=${(/** @type {CardSummary} */ card) => card.uuid} />
          <${Pager} next=${list.next} />`
        : html`<${Empty} icon=${q ? "search" : "check"} title=${nothing}>
          ${q && !show && html`<button class="button" onClick=${() => setQuery({ show: "all" })}>Look among all cards</button>`}
        <//>`
    }
  <//>`;
}

export function HealthPage() {
  const { query } = route.use();
  const [q, show] = [query.get("q") ?? "", query.get("show") === "all" ? "all" : ""];
  /** @type {import("../../lib/poll.js").Polled<import("api").CardList>} */
  const polled = usePoll(
    apiUrl("cards", { q, all: show ? "true" : null, cursor: query.get("cursor"), limit: PAGE_SIZE }),
    10,
  );

  /** @param {import("api").CardList} list */
  function content(list) {
    const toDrain = list.nodes.filter((node) => node.verdict.health === "drain");
    const degraded = list.nodes.filter((node) => node.verdict.health === "degraded");
    const drained = toDrain.filter((node) => node.scheduler_drain).length;
    const stats = [
      {
        label: "Nodes to drain",
        value: number(toDrain.length),
        tone: toDrain.length > drained && "text-critical",
        note: drained > 0 && `${number(drained)} drained already`,
      },
      { label: "Degraded nodes", value: number(degraded.length), tone: degraded.length > 0 && "text-warning" },
      {
        label: "Cards with faults",
        value: number(list.total_with_faults),
        note: `of ${counted(list.total, "card")} on record`,
      },
    ];
    return html`
      <${Stats} stats=${stats} />
      ${toDrain.length > 0 && html`<${Nodes} title="Nodes to drain" note="unfit for new jobs" nodes=${toDrain} />`}
      ${degraded.length > 0 && html`<${Nodes} title="Degraded nodes" note="can still take jobs" nodes=${degraded} />`}
      <${Cards} list=${list} q=${q} show=${show} />
    `;
  }

  return html`<${PageHead} title="Health" />${loaded(polled, content)}`;
}
