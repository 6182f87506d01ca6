// Every node's GPUs: as tiles while there are few, and as a heat map beyond that.
import { byName, cardName, duration, number } from "../../lib/format.js";
import { links } from "../../lib/links.js";
import { here, route } from "../../lib/router.js";
import { now, useMe } from "../../lib/session.js";
import { html } from "../../lib/ui.js";
import { GpuTiles } from "../../components/gpu-tile.js";
import { Icon, Mark } from "../../components/icons.js";
import { Choice, Section } from "../../components/layout.js";
import { ServiceBadges } from "../../components/service.js";
import { Empty } from "../../components/states.js";
import { HeatMap } from "./heat-map.js";

/** @typedef {import("api").NodeSummary} NodeSummary */

/** @param {import("api").GpuSummary} gpu */
const hasRoom = (gpu) => gpu.state === "free" || Boolean(gpu.free_instances?.length);

/** @param {{node: NodeSummary, me: string}} props */
function NodeRow({ node, me }) {
  const models = [...new Set(node.gpus?.map((gpu) => cardName(gpu.name)))].join(", ");
  const downFor = node.last_seen ? `Down for ${duration(now() - node.last_seen)}` : "Down";
  const onGpus = node.gpus?.some((gpu) => gpu.severity === node.severity);
  const isUnread = node.up && node.problem && node.gpus?.every((gpu) => gpu.state === "unknown");
  return html`<li class="node-row">
    <div class="node-name">
      <a class="inline" href=${links.node(node.name)}>
        <strong>${node.name}</strong>${node.severity && !onGpus && html`<${Mark} level=${node.severity} />`}
      </a>
      ${node.up ? html`<span class="note clip" title=${models}>${models}</span>` : html`<span class="note text-critical">${downFor}</span>`}
      <${ServiceBadges} node=${node} />
    </div>
    ${
      node.gpus?.length && !isUnread
        ? html`<${GpuTiles} node=${node} me=${me} />`
        : html`<p class="node-problem">${node.problem ?? "No GPUs have been reported."}</p>`
    }
  </li>`;
}

/** @param {{counts?: Record<string, number>, chosen: string | null}} props */
function FreeModels({ counts = {}, chosen }) {
  // The chosen model keeps its chip when its last free card is taken, since it still filters the nodes.
  const models = [...new Set([...Object.keys(counts), ...(chosen ? [chosen] : [])])].sort(byName);
  if (!models.length) return null;
  /** @param {string} model Models that share a short name keep their whole names. */
  const label = (model) =>
    models.some((other) => other !== model && cardName(other) === cardName(model)) ? model : cardName(model);
  return html`<div class="free-models">
    <span class="note">Free now</span>
    ${models.map((model) => {
      const isChosen = model === chosen;
      const href = here({ free_model: isChosen ? null : model });
      return html`<a key=${model} href=${href} aria-current=${isChosen ? "true" : null}>
        <b>${number(counts[model] ?? 0)}</b> × ${label(model)}${isChosen && html`<${Icon} name="close" />`}
      </a>`;
    })}
  </div>`;
}

/** @param {{compact: boolean, me: string}} props */
function Key({ compact, me }) {
  const own = compact
    ? [
        ["heat-1", "Little memory in use"],
        ["heat-3", "Nearly full"],
        ["free", "Free"],
        ["reserved", "Reserved or out of service"],
        ["warning", "Warning"],
        ["critical", "Critical"],
        ["unknown", "No data"],
      ]
    : [
        ["used", "Memory, by process"],
        ["stray hatched", "Stray memory"],
        ["free", "Free"],
      ];
  return html`<ul class="legend cells-key">
    ${[...own, ...(me ? [["mine", "Yours"]] : [])].map(([kind, text]) => html`<li><i class=${kind}></i>${text}</li>`)}
    ${compact && html`<li><${Mark} level="info" />In maintenance or drained</li>`}
    ${!compact && html`<li class="note">Below each bar: memory and utilization</li>`}
  </ul>`;
}

/** @param {{overview: import("api").Overview}} props */
export function Nodes({ overview }) {
  const { query } = route.use();
  const me = useMe();
  const search = query.get("q")?.trim();
  const freeModel = query.get("free_model");
  const show = query.get("show") ?? "";
  const nodes = overview.nodes.filter((node) => show !== "free" || node.gpus?.some(hasRoom));
  const options = [
    ["", "All"],
    ["free", "Free"],
    ["problems", "Problems"],
  ];

  /** @returns {import("../../lib/ui.js").Children} */
  function body() {
    if (!nodes.length) {
      const wanted = freeModel ? cardName(freeModel) : show === "free" && "GPU";
      const isNarrowed = search || query.get("model") || show === "problems";
      return html`<${Empty} icon="search" title=${wanted && !isNarrowed ? `No ${wanted} is free` : "No node matches"}>
        <a class="button" href="./">Clear the filters</a>
      <//>`;
    }
    const drawing = overview.compact
      ? html`<${HeatMap} nodes=${nodes} me=${me} />`
      : html`<ul class="panel">${nodes.map((node) => html`<${NodeRow} key=${node.name} node=${node} me=${me} />`)}</ul>`;
    const key = html`<${Key} compact=${overview.compact} me=${me} />`;
    // A heat map cannot be read without its key, and may be several screens long.
    return overview.compact ? html`${key}${drawing}` : html`${drawing}${key}`;
  }

  return html`<${Section} title="Nodes"
    actions=${html`<${Choice} label="Nodes to show" name="show" value=${show || (freeModel ? "free" : "")} options=${options} clear=${["model", "free_model"]} />`}>
    <${FreeModels} counts=${overview.free_by_model} chosen=${freeModel} />
    ${body()}
  <//>`;
}
