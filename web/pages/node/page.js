import { apiUrl } from "../../lib/api.js";
import { isNotice } from "../../lib/findings.js";
import { percent, size } from "../../lib/format.js";
import { usePoll } from "../../lib/poll.js";
import { html } from "../../lib/ui.js";
import { Chart, lineStyle, peaksNote } from "../../charts/chart.js";
import { markersOf, useAlertsDuring } from "../../charts/gpu.js";
import { useHistory, useRange, zoomTo } from "../../charts/range.js";
import { HistorySection, charts } from "../../charts/section.js";
import { FiringSection } from "../../components/firing.js";
import { PageHead, Section, dotted } from "../../components/layout.js";
import { NodeService } from "../../components/service.js";
import { loaded } from "../../components/states.js";
import { Freshness } from "./freshness.js";
import { LastJobs } from "./last-jobs.js";
import { Matrix, cardsOf } from "./matrix.js";
import { Processes } from "./processes.js";

/** @param {{node: import("api").NodeDetail}} props */
function NodeHistory({ node }) {
  const range = useRange();
  /** @type {import("../../lib/poll.js").Polled<import("api").NodeHistory>} */
  const polled = useHistory("history/node", { node: node.name, points: 200 }, range);
  const alerts = useAlertsDuring({ node: node.name }, range).filter((alert) => !isNotice(alert));
  return html`<${HistorySection} range=${range}>
    ${charts(polled, (history) => {
      /** @param {string} reading @param {"mean" | "max"} statistic */
      const lines = (reading, statistic) =>
        history.gpus?.map(({ index, readings }) => ({
          label: `GPU ${index}`,
          values: readings?.[reading]?.[statistic] ?? [],
          ...lineStyle(index),
        })) ?? [];
      const shared = { history, span: [range.since, range.until], markers: markersOf(alerts), onZoom: zoomTo };
      return html`
        <${Chart} ...${shared} title="Memory" format=${size} series=${lines("memory_used", "max")} note=${peaksNote(history)} />
        <${Chart} ...${shared} title="Utilization" format=${percent} series=${lines("utilization", "mean")} />
      `;
    })}
  <//>`;
}

/** @param {{name: string}} props */
export function NodePage({ name }) {
  /** @type {import("../../lib/poll.js").Polled<import("api").NodeDetail>} */
  const polled = usePoll(apiUrl(`nodes/${encodeURIComponent(name)}`));
  return loaded(
    polled,
    (node) => {
      const about = dotted(
        cardsOf(node),
        node.driver_version && `driver ${node.driver_version}`,
        node.cuda_version && `CUDA ${node.cuda_version}`,
        node.version && `agent\u00a0${node.version}`,
      );
      const gpus = node.report?.gpus ?? [];
      return html`
        <${PageHead} title=${node.name} trail=${[["Overview", "./"]]} about=${about} />
        <${Freshness} node=${node} />
        <${NodeService} node=${node} />
        ${
          gpus.length > 0 &&
          html`<${Section} title="Jobs and GPUs" note="Granted beside used"><${Matrix} node=${node} /><//>`
        }
        <${LastJobs} node=${node} />
        <${FiringSection} filter=${{ node: node.name }} />
        ${gpus.length > 0 && html`<${Processes} node=${node} gpus=${gpus} />`}
        <${NodeHistory} node=${node} />
      `;
    },
    { page: true },
  );
}
