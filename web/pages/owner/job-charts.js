// A job's ranks, its faults and its hosts on one time axis, to show why it was slow at any moment.
import { counted, decimal, percent, size } from "../../lib/format.js";
import { html } from "../../lib/ui.js";
import { Chart, lineStyle, peaksNote } from "../../charts/chart.js";
import { THROTTLES, markersOf, periodsWith } from "../../charts/gpu.js";
import { useHistory, zoomTo } from "../../charts/range.js";
import { HistorySection, charts } from "../../charts/section.js";
import { TotalChart, memoryByGpu, placeOf } from "./totals.js";

/** @typedef {import("api").OwnerHistory} History */

const MAX_GPUS_NAMED = 3;

/** @param {History} history @returns {import("../../charts/chart.js").Shading[]} */
function throttling(history) {
  // Most healthy training runs at the power cap, so shading that would cover the whole chart.
  return THROTTLES.filter(({ routine }) => !routine).flatMap(({ label, mask, color }) => {
    const slowed = (history.gpus ?? [])
      .map((gpu) => ({ gpu, periods: periodsWith(history, gpu.clock_event_reasons, mask) }))
      .filter(({ periods }) => periods.length);
    if (!slowed.length) return [];
    const where =
      slowed.length > MAX_GPUS_NAMED ? counted(slowed.length, "GPU") : slowed.map(({ gpu }) => placeOf(gpu)).join(", ");
    // The periods of many GPUs would be painted over one another until they hid the lines.
    const any = history.times.map((_, at) =>
      slowed.reduce((all, { gpu }) => all | (gpu.clock_event_reasons?.[at] ?? 0), 0),
    );
    return [{ label: `${label}: ${where}`, color, periods: periodsWith(history, any, mask) }];
  });
}

/** @param {History} history */
function hostCharts(history) {
  const { host } = history;
  /** @type {(name: string, label: string, color: string, dashed?: boolean) => import("../../charts/chart.js").Series[]} */
  const line = (name, label, color, dashed) => {
    // RAM runs out at a peak, as GPU memory does.
    const values = (name === "ram_used" ? host?.max : host?.mean)?.[name];
    return values ? [{ label, values, color, dashed }] : [];
  };
  return [
    {
      title: "CPU cores",
      format: decimal,
      series: [...line("cpus_used", "Used", "series-1"), ...line("cpus_granted", "Granted", "ink-2", true)],
    },
    {
      title: "RAM",
      format: size,
      note: peaksNote(history),
      series: [...line("ram_used", "Used", "series-1"), ...line("ram_limit", "Limit", "ink-2", true)],
    },
    {
      title: "Time spent waiting",
      format: percent,
      series: [
        ...line("io_wait", "I/O wait", "series-1"),
        ...line("io_pressure", "I/O pressure", "series-2"),
        ...line("cpu_pressure", "For a CPU", "series-3"),
      ],
    },
  ].filter(({ series }) => series.length);
}

/** @param {{id: string, range: import("../../charts/range.js").Range, alerts?: import("api").Alert[]}} props */
export function JobCharts({ id, range, alerts = [] }) {
  /** @type {import("../../lib/poll.js").Polled<History>} */
  const polled = useHistory("history/job", { id, points: 200 }, range);
  return html`<${HistorySection} range=${range}>
    ${charts(polled, (history) => {
      const shared = { history, span: [range.since, range.until], onZoom: zoomTo };
      const ranks = (history.gpus ?? []).map((gpu, place) => ({
        label: placeOf(gpu),
        values: gpu.utilization,
        ...lineStyle(place),
      }));
      const leftOut =
        history.gpus_left_out &&
        `${counted(history.gpus_left_out, "GPU nearer the median is", "GPUs nearer the median are")} not drawn`;
      return html`
        <${Chart} tall ...${shared} title="Utilization of each GPU" format=${percent} series=${ranks}
          markers=${markersOf(alerts)} shadings=${throttling(history)} note=${leftOut || null} />
        <${TotalChart} ...${shared} title="Memory" format=${size} series=${memoryByGpu(history)} note=${peaksNote(history)} />
        ${hostCharts(history).map((chart) => html`<${TotalChart} key=${chart.title} ...${shared} ...${chart} />`)}
      `;
    })}
  <//>`;
}
