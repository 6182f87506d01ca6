import { apiUrl } from "../lib/api.js";
import { cardName, celsius, counted, megahertz, percent, sentenceCase, size, watts } from "../lib/format.js";
import { links } from "../lib/links.js";
import { usePoll } from "../lib/poll.js";
import { html, useRef } from "../lib/ui.js";
import * as gpuCharts from "../charts/gpu.js";
import { useHistory, useRange, zoomTo } from "../charts/range.js";
import { HistorySection, charts } from "../charts/section.js";
import { FiringSection } from "../components/firing.js";
import { stateText } from "../components/gpu-tile.js";
import { Stats, PageHead, Section, dotted } from "../components/layout.js";
import { PostMortemSection } from "../components/postmortems.js";
import { Empty, Notice, loaded } from "../components/states.js";
import { Table } from "../components/table.js";
import { Freshness } from "./node/freshness.js";
import { LastJobs } from "./node/last-jobs.js";
import { Processes } from "./node/processes.js";

/** @typedef {import("api").GpuSummary} GpuSummary */
/** @typedef {import("api").NodeDetail} NodeDetail */

/** @param {{node: string, uuid: string}} props */
function GpuHistory({ node, uuid }) {
  const range = useRange();
  /** @type {import("../lib/poll.js").Polled<import("api").GpuHistory>} */
  const polled = useHistory("history/gpu", { node, gpu: uuid }, range);
  const alerts = gpuCharts.useAlertsDuring({ node, gpu: uuid }, range);
  return html`<${HistorySection} range=${range}>
    ${charts(polled, (history) => {
      const forecast = range.name ? gpuCharts.forecastOf(alerts, history) : undefined;
      const props = { history, alerts, span: gpuCharts.spanWith(range, forecast), onZoom: zoomTo };
      return html`
        <${gpuCharts.MemoryChart} ...${props} forecast=${forecast} markers=${gpuCharts.markersOf(alerts)} />
        <${gpuCharts.ActivityChart} ...${props} />
        <${gpuCharts.PowerChart} ...${props} />
        <${gpuCharts.TemperatureChart} ...${props} />
        <${gpuCharts.ClockChart} ...${props} />
        ${gpuCharts.hasLinkErrors(history) && html`<${gpuCharts.LinkErrorChart} ...${props} />`}
      `;
    })}
  <//>`;
}

/** @param {{summary: GpuSummary, gpu: import("api").Gpu}} props */
function Readings({ summary, gpu }) {
  /** @type {import("../components/layout.js").Stat[]} */
  const stats = [
    {
      label: gpu.unified_memory ? "Unified memory" : "Memory",
      value: size(summary.memory_used),
      note: summary.memory_total && `${size(summary.memory_free)} free of ${size(summary.memory_total)}`,
    },
    {
      label: "Utilization",
      value: percent(gpu.utilization),
      note: gpu.sm_activity != null && `${percent(gpu.sm_activity)} SM activity`,
    },
    {
      label: "Power",
      value: watts(gpu.power_watts),
      note: gpu.power_limit_watts && `of ${watts(gpu.power_limit_watts)}`,
    },
    {
      label: "Temperature",
      value: celsius(gpu.temperature_celsius),
      note: gpu.memory_temperature_celsius && `memory ${celsius(gpu.memory_temperature_celsius)}`,
    },
    {
      label: "SM clock",
      value: megahertz(gpu.sm_clock_mhz),
      note: gpu.max_sm_clock_mhz && `of ${megahertz(gpu.max_sm_clock_mhz)}`,
    },
  ];
  if (gpu.pcie_width && gpu.pcie_generation) {
    const best =
      gpu.pcie_max_width && gpu.pcie_max_generation && `of Gen${gpu.pcie_max_generation} x${gpu.pcie_max_width}`;
    const note = [best, gpu.nvlinks_up && `${counted(gpu.nvlinks_up, "NVLink")} up`].filter(Boolean).join(", ");
    stats.push({ label: "PCIe link", value: `Gen${gpu.pcie_generation} x${gpu.pcie_width}`, note });
  }
  return html`<${Stats} stats=${stats} />`;
}

/** @type {import("../components/table.js").Column<import("api").MigInstance>[]} */
const MIG_COLUMNS = [
  { title: "Profile", cell: (instance) => instance.profile },
  { title: "Used", numeric: true, cell: (instance) => size(instance.memory_used) },
  { title: "Capacity", numeric: true, cell: (instance) => size(instance.memory_total) },
  { title: "UUID", class: "wide", cell: (instance) => html`<span class="mono note">${instance.uuid}</span>` },
];

/** @param {NodeDetail} node */
const trailTo = (node) => [
  ["Overview", "./"],
  [node.name, links.node(node.name)],
];

/** @param {string} uuid */
const identity = (uuid) => [
  html`<span class="mono note">${uuid}</span>`,
  html`<a class="link" href=${links.card(uuid)}>Card record</a>`,
];

/** @param {{node: NodeDetail, summary: GpuSummary}} props */
function GpuDetail({ node, summary }) {
  const gpu = node.report?.gpus?.find(({ uuid }) => uuid === summary.uuid);
  const about = dotted(cardName(summary.name), stateText(summary), ...identity(summary.uuid));
  return html`
    <${PageHead} title="GPU ${summary.index}" trail=${trailTo(node)} about=${about}>
      ${
        (node.gpus?.length ?? 0) > 1 &&
        html`<nav class="choice" aria-label="GPUs of this node">
        ${node.gpus?.map(
          ({ index }) =>
            html`<a href=${links.gpu(node.name, index)} aria-label="GPU ${index}" aria-current=${index === summary.index ? "page" : null}>${index}</a>`,
        )}
      </nav>`
      }
    <//>
    <${Freshness} node=${node} />
    ${gpu?.fault && html`<${Notice} level="critical"><strong>This GPU cannot be read.</strong> State: ${sentenceCase(gpu.fault).toLowerCase()}.<//>`}
    ${gpu && !gpu.fault && html`<${Readings} summary=${summary} gpu=${gpu} />`}
    <${LastJobs} node=${node} uuid=${summary.uuid} />
    <${FiringSection} filter=${{ node: node.name, gpu: summary.uuid }} />
    <${GpuHistory} node=${node.name} uuid=${summary.uuid} />
    ${
      Boolean(gpu?.mig_instances?.length) &&
      html`<${Section} title="MIG instances">
      <${Table} label="MIG instances" columns=${MIG_COLUMNS} rows=${gpu?.mig_instances} rowKey=${(/** @type {{uuid: string}} */ row) => row.uuid} />
    <//>`
    }
    ${gpu && !gpu.fault && html`<${Processes} node=${node} gpus=${[gpu]} />`}
    <${PostMortemSection} filter=${{ node: node.name, gpu: summary.uuid }} />
  `;
}

/**
 * A GPU that its node no longer reports, as after the driver failed, still has its history.
 * @param {{node: NodeDetail, gpu: string}} props
 */
function FormerGpu({ node, gpu }) {
  const range = useRange();
  // A link to an old alert brings its own range. Any other looks back as far as a chart can.
  const span = range.name ? { since: "30d" } : { since: Math.floor(range.since), until: Math.ceil(range.until) };
  /** @type {import("../lib/poll.js").Polled<import("api").GpuHistory>} */
  const polled = usePoll(apiUrl("history/gpu", { node: node.name, gpu, points: 40, ...span }), 60);
  const known = useRef(/** @type {import("api").GpuSeries | null} */ (null));
  // The page stays when its reader moves to a range in which the GPU has no readings.
  const card = (known.current = polled.data?.gpu ?? known.current);
  if (!card) {
    const noSuchGpu = () => html`<${Empty} page icon="chip" title="No such GPU">
      <p>${node.name} reports no GPU ${gpu} now.</p>
      <a class="button" href=${links.node(node.name)}>Go to the node</a>
    <//>`;
    return loaded(polled, noSuchGpu, { page: true });
  }
  const filter = { node: node.name, gpu: card.uuid };
  return html`
    <${PageHead} title="GPU ${card.index}" trail=${trailTo(node)} about=${dotted(...identity(card.uuid))} />
    <${Notice} level="warning"><strong>${node.name} no longer reports this GPU.</strong> ${node.problem}<//>
    <${FiringSection} filter=${filter} />
    <${GpuHistory} node=${node.name} uuid=${card.uuid} />
    <${PostMortemSection} filter=${filter} />
  `;
}

/** @param {{name: string, gpu: string}} props `gpu` is an index or a UUID */
export function GpuPage({ name, gpu }) {
  /** @type {import("../lib/poll.js").Polled<NodeDetail>} */
  const polled = usePoll(apiUrl(`nodes/${encodeURIComponent(name)}`));
  return loaded(
    polled,
    (node) => {
      const summary = node.gpus?.find(({ uuid, index }) => gpu === uuid || gpu === String(index));
      if (summary) return html`<${GpuDetail} key=${summary.uuid} node=${node} summary=${summary} />`;
      return html`<${FormerGpu} key="${name} ${gpu}" node=${node} gpu=${gpu} />`;
    },
    { page: true },
  );
}
