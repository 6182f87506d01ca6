// One GPU as a tile: who is on it, and its memory as a bar split by process.
import { DASH, GIB, NOTABLE_SHARE, capitalized, percent, size, sum } from "../lib/format.js";
import { links } from "../lib/links.js";
import { classes, html } from "../lib/ui.js";
import { Mark } from "./icons.js";

/** @typedef {import("api").GpuSummary} GpuSummary */

const STATE_NAMES = {
  free: "Free",
  in_use: "In use",
  reserved: "Reserved",
  faulty: "Faulty",
  unknown: "No data",
};

/** @param {GpuSummary} gpu */
export function stateText({ state, not_free_reason: reason, only_for: people }) {
  if (state === "free" && people) return `Free, only for ${people}`;
  if (!reason) return STATE_NAMES[state];
  return state === "in_use" ? capitalized(reason) : `${STATE_NAMES[state]}: ${reason}`;
}

/** @param {{gpu: GpuSummary, me: string}} props */
function MemoryBar({ gpu, me }) {
  const tenants = gpu.tenants ?? [];
  const total = gpu.memory_total || Infinity;
  const unowned = (gpu.memory_used ?? 0) - sum(tenants, (tenant) => tenant.memory_used);
  const strays = tenants.filter((tenant) => tenant.misplaced);
  /** @type {(key: string | number, bytes: number | null, kind: string | false, title: string) => unknown} */
  const segment = (key, bytes, kind, title) =>
    html`<i key=${key} class=${kind || null} style=${{ width: `${((bytes ?? 0) / total) * 100}%` }} title="${title}: ${size(bytes)}"></i>`;
  /** @param {import("api").Tenant} tenant */
  const nameOf = (tenant) => [tenant.name, tenant.user].filter(Boolean).join(", ");

  return html`<span class="memory-bar">
    ${tenants
      .filter((tenant) => !tenant.misplaced)
      .map((tenant) => segment(tenant.pid, tenant.memory_used, tenant.user === me && "mine", nameOf(tenant)))}
    ${unowned / total > NOTABLE_SHARE && segment("unowned", unowned, "unowned", "No known process")}
    ${
      strays.length > 0 &&
      segment(
        "strays",
        sum(strays, (tenant) => tenant.memory_used),
        "stray hatched",
        `Stray (${[...new Set(strays.map(nameOf))].join("; ")})`,
      )
    }
  </span>`;
}

/** @param {GpuSummary} gpu */
function occupant(gpu) {
  const tenants = gpu.tenants?.filter((tenant) => !tenant.system) ?? [];
  const working = tenants.filter((tenant) => !tenant.misplaced);
  const main = working[0] ?? tenants[0];
  if (gpu.state === "free" && gpu.only_for) return `For ${gpu.only_for}`;
  if (gpu.state !== "in_use" || !main) return STATE_NAMES[gpu.state];
  const others = new Set(working.map((tenant) => tenant.user)).size - 1;
  return `${main.user ?? main.name}${others > 0 ? ` +${others}` : ""}`;
}

/** @param {GpuSummary} gpu */
function memoryText({
  state,
  memory_used: used,
  memory_total: total,
  free_instances: instances,
  headroom_bytes: left,
  last_users: lastUsers,
}) {
  if (instances?.length) return `${instances.length} MIG free`;
  if (state === "free") return total ? `${Math.round(total / GIB)}G` : "";
  if (used == null) return lastUsers?.length ? `was ${lastUsers.join(", ")}` : DASH;
  if (left != null) return `${left < GIB ? "<1" : Math.round(left / GIB)}G left`;
  return used && used < GIB ? "<1G" : `${Math.round(used / GIB)}G`;
}

/** @param {{node: string, gpu: GpuSummary, me: string}} props */
export function GpuTile({ node, gpu, me }) {
  const isTight = gpu.headroom_bytes != null;
  const used = gpu.last_users?.length
    ? `At its node's last report: ${gpu.last_users.join(", ")}`
    : `${size(gpu.memory_used)} of ${size(gpu.memory_total)} used`;
  return html`<a href=${links.gpu(node, gpu.index)} class=${classes("tile", gpu.state, gpu.severity, (gpu.users ?? gpu.last_users)?.includes(me) && "mine")}>
    <span class="tile-line">
      <span class="spoken">${node} GPU</span><span class="tile-index">${gpu.index}</span>
      <span class="tile-name clip" title=${(gpu.not_free_reason || gpu.only_for) && stateText(gpu)}>${occupant(gpu)}</span>
      ${(gpu.severity || isTight) && html`<${Mark} level=${gpu.severity ?? "info"} />`}
    </span>
    <${MemoryBar} gpu=${gpu} me=${me} />
    <span class="tile-line tile-stats">
      <span class="clip" title=${isTight ? `Little memory to spare: ${used}` : used}>${memoryText(gpu)}</span>
      ${gpu.state === "in_use" && html`<span title="Utilization">${percent(gpu.utilization)}</span>`}
    </span>
  </a>`;
}

/** @param {{node: import("api").NodeSummary, me: string}} props */
export const GpuTiles = ({ node, me }) =>
  html`<div class="tiles">${node.gpus?.map((gpu) => html`<${GpuTile} key=${gpu.uuid} node=${node.name} gpu=${gpu} me=${me} />`)}</div>`;
