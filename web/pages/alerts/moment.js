// The chart of the moment at which something went wrong on a GPU.
import { apiUrl } from "../../lib/api.js";
import { chartsOf } from "../../lib/findings.js";
import { links } from "../../lib/links.js";
import { usePoll } from "../../lib/poll.js";
import { recordingStart } from "../../lib/session.js";
import { html } from "../../lib/ui.js";
import * as gpuCharts from "../../charts/gpu.js";
import { charts } from "../../charts/section.js";
import { Section } from "../../components/layout.js";

/** Enough to show the cause: the slowest alert to fire waits half an hour. */
export const SECONDS_BEFORE = 45 * 60;

/** By the names that the server gives in each kind's `charts`. */
const CHARTS = {
  memory: gpuCharts.MemoryChart,
  stray: gpuCharts.StrayChart,
  activity: gpuCharts.ActivityChart,
  power: gpuCharts.PowerChart,
  clock: gpuCharts.ClockChart,
  links: gpuCharts.LinkErrorChart,
  temperature: gpuCharts.TemperatureChart,
};

/**
 * @param {object} props
 * @param {string} props.node
 * @param {number} props.index
 * @param {string} props.uuid
 * @param {number} props.since
 * @param {number} props.until
 * @param {import("api").Alert[]} props.alerts
 * @param {import("../../charts/chart.js").Marker[]} props.markers
 * @param {string} [props.kind]
 */
export function Moment({ node, index, uuid, since, until, alerts, markers, kind = "" }) {
  const start = Math.max(since, recordingStart.get() ?? 0);
  // Whole minutes, so that the URL holds still while a firing alert's range grows.
  const [from, to] = [Math.floor(start / 60) * 60, Math.ceil(until / 60) * 60];
  /** @type {import("../../lib/poll.js").Polled<import("api").GpuHistory>} */
  const polled = usePoll(apiUrl("history/gpu", { node, gpu: uuid, since: from, until: to }), 10);
  const open = html`<a class="button small" href=${links.gpu(node, index, { from, to })}>Open GPU ${index}</a>`;
  return html`<${Section} title="The moment" actions=${open}>
    ${charts(polled, (history) => {
      const forecast = gpuCharts.forecastOf(alerts, history);
      const props = {
        history,
        alerts,
        markers,
        forecast,
        span: gpuCharts.spanWith({ since: from, until: to }, forecast),
      };
      return chartsOf(kind).map((name, _, all) => html`<${CHARTS[name]} ...${props} tall=${all.length === 1} />`);
    })}
  <//>`;
}
