// Held, used and wasted GPU-hours and their cost, by owner, place, model or calendar.
import { apiUrl } from "../../lib/api.js";
import { DAY, MIN_SHOWN, decimal, period, sentenceCase } from "../../lib/format.js";
import { links } from "../../lib/links.js";
import { usePoll } from "../../lib/poll.js";
import { here, route } from "../../lib/router.js";
import { now } from "../../lib/session.js";
import { html } from "../../lib/ui.js";
import { Chart } from "../../charts/chart.js";
import { Icon } from "../../components/icons.js";
import { Choice, Stats, PageHead, Section, dotted } from "../../components/layout.js";
import { loaded } from "../../components/states.js";
import { costStats, usageStats, weightedStat } from "../../components/usage-stats.js";
import { PeriodPicker, forServer } from "./period.js";
import { CALENDAR, usageTable } from "./table.js";

/** @typedef {import("api").UsageReport} Report */

const FILTERS = ["user", "account", "partition", "namespace", "workload", "node", "model"];
const GROUPINGS = ["user", "job", ...FILTERS.slice(1), ...CALENDAR];
const PAGE_SIZE = 200;
const MAX_TREND_DAYS = 1000;
const MIN_TREND_DAYS = 3;
// The last seconds of a period are not stored yet, so a gap of less than this on every GPU is not an outage.
const MIN_MISSING_SECONDS = 60;

/** @param {Report} report @returns {import("../../components/layout.js").Stat[]} */
function totals({ total, currency, observed_hours: observed, no_data_hours: missing, ...held }) {
  const length = held.until - Math.max(held.since, held.recorded_since ?? 0);
  const isMissing = missing >= MIN_SHOWN && (missing / (observed + missing)) * length > MIN_MISSING_SECONDS;
  const noData = isMissing ? [{ label: "No data", value: decimal(missing), note: "GPU-hours not seen" }] : [];
  if (!observed) return noData;
  const peak = held.peak_gpus_held == null ? "" : `, ${decimal(held.peak_gpus_held)} at the peak`;
  return [
    ...usageStats(total).toSpliced(2, 0, weightedStat(total)),
    { label: "GPUs held", value: decimal(held.mean_gpus_held), note: `mean${peak}` },
    ...costStats(total, currency),
    ...noData,
  ];
}

/** @param {{asked: import("../../lib/router.js").Query}} props */
function Trend({ asked }) {
  /** @type {import("../../lib/poll.js").Polled<Report>} */
  const { data } = usePoll(apiUrl("usage", { ...asked, by: "day", limit: MAX_TREND_DAYS }), 300);
  const days = data?.rows ?? [];
  if (days.length < MIN_TREND_DAYS) return null;
  const times = days.map(({ name }) => Date.parse(name ?? "") / 1000);
  const peaks = days.map((day) => day.peak_gpus_held ?? null);
  const series = [
    { label: "Daily mean", values: days.map((day) => day.mean_gpus_held ?? null), color: "series-1", area: true },
    ...(peaks.some(Boolean) ? [{ label: "Peak", values: peaks, color: "ink-3", peak: true }] : []),
  ];
  return html`<${Chart} title="GPUs held" history=${{ times, step: DAY }} span=${[times[0], times[times.length - 1] + DAY]}
    series=${series} format=${decimal} />`;
}

export function UsagePage() {
  const { query } = route.use();
  const [by, since, until] = [query.get("by") ?? "user", query.get("since") ?? "7d", query.get("until")];
  const filters = FILTERS.flatMap((name) => (query.get(name) ? [[name, query.get(name) ?? ""]] : []));
  const selection = { since: forServer(since), until: forServer(until), ...Object.fromEntries(filters) };
  // Release 0.1.0's links sort by the grouping's own name, as in `sort=user`.
  const asked = { ...selection, by, sort: query.get("sort")?.replace(by, "name") };
  /** @type {import("../../lib/poll.js").Polled<Report>} */
  const polled = usePoll(apiUrl("usage", { ...asked, limit: PAGE_SIZE, cursor: query.get("cursor") }), 30);
  const { data } = polled;
  const begins = data?.recorded_since ?? 0;
  const beginsWithin = data && data.since < begins && begins < data.until;
  const about = dotted(
    data && period(beginsWithin ? begins : data.since, data.until, now()),
    beginsWithin && "from the first record",
  );
  const chips = filters.map(
    ([
      name,
      value,
    ]) => html`<a class="button small" href=${here({ [name]: null, cursor: null })} title="Remove this filter">
        ${name}: ${value}<${Icon} name="close" />
      </a>
      ${(name === "user" || name === "node") && html`<a class="link" href=${links[name](value)}>Open ${value}</a>`}`,
  );
  const grouping = html`<${Choice} label="Group by" name="by" value=${by} clear=${["cursor"]}
    options=${GROUPINGS.map((name) => [name, sentenceCase(name)])} />`;
  const stats = data ? totals(data) : [];

  return html`
    <${PageHead} title="Usage" about=${about}>
      <${PeriodPicker} since=${since} until=${until} report=${data} />
      <a class="button" download href=${apiUrl("usage", { ...asked, format: "csv" })}><${Icon} name="download" />Export CSV</a>
    <//>
    ${chips.length > 0 && html`<div class="actions">${chips}</div>`}
    ${stats.length > 0 && html`<${Stats} stats=${stats} />`}
    <${Trend} asked=${selection} />
    <${Section} title="GPU-hours" actions=${grouping}>${loaded(polled, usageTable)}<//>
  `;
}
