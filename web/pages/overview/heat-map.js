// Thousands of GPUs as one cell each. The map is one stop for the Tab key, and the arrows move within it.
import { cardName, counted } from "../../lib/format.js";
import { titleOf } from "../../lib/findings.js";
import { links } from "../../lib/links.js";
import { shortNames } from "../../lib/short-names.js";
import { Memo, html, useState } from "../../lib/ui.js";
import { Mark } from "../../components/icons.js";
import { statusesOf } from "../../components/service.js";

/** @typedef {import("api").NodeSummary} NodeSummary */

// The fewer the nodes, the larger their blocks. overview.css gives each size room for a name of this length.
const BLOCK_SIZES = [
  { size: "large", maxNodes: 160, maxNameLength: 18 },
  { size: "medium", maxNodes: 500, maxNameLength: 13 },
  { size: "small", maxNodes: Infinity, maxNameLength: 9 },
];

/** @type {(gpu: import("api").GpuSummary, me: string) => string} */
function cellOf(gpu, me) {
  if (gpu.severity && gpu.severity !== "info") return gpu.severity;
  if (gpu.state !== "in_use") return gpu.state;
  if (gpu.users?.includes(me)) return "mine";
  return `heat-${Math.min(3, 1 + Math.floor((3 * (gpu.memory_used ?? 0)) / (gpu.memory_total || Infinity)))}`;
}

/** @param {NodeSummary} node */
function describe(node) {
  const { name, up, gpus = [], alert_kinds: kinds = [], problem } = node;
  const free = gpus.filter((gpu) => gpu.state === "free").length;
  const cards = gpus.length ? `${gpus.length} × ${cardName(gpus[0].name)}, ${free} free` : (problem ?? "no GPUs");
  return [`${name}: ${up ? cards : "down"}`, ...statusesOf(node).map(({ label }) => label), ...kinds.map(titleOf)].join(
    ". ",
  );
}

/** @param {KeyboardEvent} event */
function onNavigationKey(event) {
  const blocks = [.../** @type {HTMLElement} */ (event.currentTarget).querySelectorAll("a")];
  const at = blocks.findIndex((block) => block === document.activeElement);
  const across = blocks.findIndex((block) => block.offsetTop !== blocks[0].offsetTop);
  /** @type {Record<string, number>} */
  const moves = {
    ArrowLeft: -1,
    ArrowRight: 1,
    ArrowUp: -across,
    ArrowDown: across,
    Home: -at,
    End: blocks.length - 1 - at,
  };
  if (!(event.key in moves) || event.altKey) return;
  event.preventDefault();
  blocks[at + moves[event.key]]?.focus();
}

/** @param {{nodes: NodeSummary[], me: string}} props */
export function HeatMap({ nodes, me }) {
  const [pointed, setPointed] = useState("");
  const current = nodes.find((node) => node.name === pointed);
  /** @param {Event} event */
  const point = (event) => {
    const name = /** @type {HTMLElement} */ (event.target).closest("a")?.dataset.node;
    if (name) setPointed(name);
  };

  /** @type {(node: NodeSummary, place: number, name: string) => unknown} */
  function block(node, place, name) {
    const cells = (node.gpus?.length ? node.gpus.map((gpu) => cellOf(gpu, me)) : ["unknown"]).join();
    const [label, href] = [describe(node), links.node(node.name)];
    const isOut = node.maintenance?.state === "active" || node.scheduler_drain;
    const mark = node.severity && node.severity !== "info" ? node.severity : isOut && "info";
    const draw =
      () => html`<a href=${href} data-node=${node.name} title=${label} aria-label=${label} tabindex=${place ? -1 : 0}>
      ${name}${mark && html`<${Mark} level=${mark} />`}
      <span class="cells">${cells.split(",").map((cell) => html`<i class=${cell}></i>`)}</span>
    </a>`;
    return html`<${Memo} key=${node.name} value=${[cells, label, href, name, !place, mark].join()} draw=${draw} />`;
  }
  function map() {
    const { size, maxNameLength } = BLOCK_SIZES.filter(({ maxNodes }) => nodes.length <= maxNodes)[0];
    const fullNames = nodes.map((node) => node.name);
    const names = shortNames(fullNames, maxNameLength);
    return html`<div class="heat-map ${size}-blocks" role="group" aria-label="Nodes"
      onKeyDown=${onNavigationKey} onMouseOver=${point} onFocusIn=${point}>
      ${nodes.map((node, place) => block(node, place, names[place]))}
    </div>`;
  }

  return html`<div class="panel">
    <${Memo} value=${nodes} draw=${map} />
    <p class="heat-readout note">
      ${current ? describe(current) : `${counted(nodes.length, "node")}, one cell a GPU. Narrow the search to see processes.`}
    </p>
  </div>`;
}
