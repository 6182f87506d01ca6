// A user's memory and utilization over time, on all nodes.
import { percent, size } from "../../lib/format.js";
import { html } from "../../lib/ui.js";
import { peaksNote } from "../../charts/chart.js";
import { useHistory, zoomTo } from "../../charts/range.js";
import { HistorySection, charts } from "../../charts/section.js";
import { TotalChart, memoryByGpu } from "./totals.js";

/** @param {{name: string, range: import("../../charts/range.js").Range}} props */
export function UserCharts({ name, range }) {
  /** @type {import("../../lib/poll.js").Polled<import("api").OwnerHistory>} */
  const polled = useHistory("history/user", { name, points: 200 }, range);
  return html`<${HistorySection} range=${range}>
    ${charts(polled, (history) => {
      const shared = { history, span: [range.since, range.until], onZoom: zoomTo };
      return html`
        <${TotalChart} ...${shared} title="Memory" format=${size} series=${memoryByGpu(history)} note=${peaksNote(history)} />
        <${TotalChart} ...${shared} title="Utilization" format=${percent}
          series=${[{ label: "Mean over the GPUs", values: history.utilization ?? [], color: "series-1" }]} />
      `;
    })}
  <//>`;
}
