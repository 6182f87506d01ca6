// What a job's page opens with: the verdict, the stats behind it, how the job ended, and advice.
import { DASH, decimal, percent, size } from "../../lib/format.js";
import { html } from "../../lib/ui.js";
import { Fix } from "../../components/finding.js";
import { Stats } from "../../components/layout.js";
import { costStats } from "../../components/usage-stats.js";

/** @param {import("api").JobReport} report @returns {import("../../components/layout.js").Stat[]} */
function stats({ usage, gpus, currency, peak_memory: peak, host_mean: mean = {}, host_peak: most = {} }) {
  const capacity = gpus.find((gpu) => gpu.peak_memory === peak)?.memory_total;
  const granted = most.cpus_granted ? `of ${decimal(most.cpus_granted)} granted, ` : "";
  return [
    { label: "Utilization", value: percent(usage.mean_utilization), note: "mean while held" },
    {
      label: "GPU-hours held",
      value: decimal(usage.held_hours),
      note: `${decimal(usage.weighted_hours)} weighted by utilization`,
    },
    { label: "Peak memory", value: size(peak), note: capacity ? `of ${size(capacity)} on one GPU` : "on one GPU" },
    mean.cpus_used == null
      ? { label: "CPU cores", value: DASH, note: "not recorded" }
      : { label: "CPU cores", value: decimal(mean.cpus_used), note: `${granted}on average` },
    most.ram_used == null
      ? { label: "Peak RAM", value: DASH, note: "not recorded" }
      : { label: "Peak RAM", value: size(most.ram_used), note: most.ram_limit && `of ${size(most.ram_limit)}` },
    ...costStats(usage, currency),
  ];
}

/** @param {{report: import("api").JobReport, shown: string[]}} props `shown` are fixes that the page gives elsewhere */
export function JobVerdict({ report, shown }) {
  const advice = report.advice?.filter((line) => !shown.includes(line)) ?? [];
  const failed = report.postmortems.some(({ confirmed }) => confirmed);
  return html`
    <p class="job-verdict">${report.verdict}</p>
    <${Stats} stats=${stats(report)} />
    ${
      report.ending &&
      !failed &&
      html`<p>It ended ${report.ending}. If it failed, <a class="link" href="explain">Explain</a> reads its log and says why.</p>`
    }
    ${
      advice.length > 0 &&
      html`<div class="panel padded stack tight"><h2>Advice</h2>${advice.map((line) => html`<${Fix} text=${line} />`)}</div>`
    }
  `;
}
