import { apiUrl } from "../../lib/api.js";
import { counted, number, size, sum } from "../../lib/format.js";
import { usePoll } from "../../lib/poll.js";
import { claimUser } from "../../lib/preferences.js";
import { queryString } from "../../lib/router.js";
import { session, useMe } from "../../lib/session.js";
import { html } from "../../lib/ui.js";
import { useRange } from "../../charts/range.js";
import { PastAlerts } from "../../components/alert-table.js";
import { FiringSection } from "../../components/firing.js";
import { Icon } from "../../components/icons.js";
import { Stats, PageHead } from "../../components/layout.js";
import { PostMortemSection, RecentFailure } from "../../components/postmortems.js";
import { loaded } from "../../components/states.js";
import { usageStats } from "../../components/usage-stats.js";
import { AskName } from "../../shell/identity.js";
import { SilentNodes } from "./placements.js";
import { UserCharts } from "./user-charts.js";
import { EndedJobs, RunningJobs } from "./user-jobs.js";

/** @param {import("api").RunningJob[]} jobs @returns {import("../../components/layout.js").Stat[]} */
function presentStats(jobs) {
  const all = jobs.flatMap((job) => job.placements);
  const known = all.filter((one) => !one.stale);
  const [gpus, knownGpus] = [all, known].map((placements) => new Set(placements.map((one) => one.gpu_uuid)).size);
  const memory = size(sum(known, (one) => one.memory_used));
  if (gpus === knownGpus) {
    return [
      { label: "GPUs now", value: number(gpus), note: `in ${counted(jobs.length, "job")}` },
      { label: "Memory now", value: memory, note: "on all of them" },
    ];
  }
  const note = `${counted(gpus - knownGpus, "GPU is", "GPUs are")} not reporting`;
  return [
    { label: "GPUs now", value: knownGpus ? `${number(knownGpus)} to ${number(gpus)}` : "Unknown", note },
    { label: "Memory now", value: "Unknown", note: knownGpus > 0 && `at least ${memory}` },
  ];
}

/** @param {{user: import("api").UserDetail}} props */
function UserDetail({ user: { name, jobs } }) {
  const me = useMe();
  const range = useRange();
  /** @type {import("../../lib/poll.js").Polled<import("api").UsageReport>} */
  const usage = usePoll(apiUrl("usage", { user: name, since: "7d" }), 60);
  /** @type {import("../../lib/poll.js").Polled<import("api").AlertPage>} */
  const past = usePoll(apiUrl("alerts", { user: name, state: "resolved", limit: 20 }), 30);
  const placements = jobs.flatMap((job) => job.placements);
  const stats = [
    ...presentStats(jobs),
    ...(usage.data ? usageStats(usage.data.total).map((stat) => ({ ...stat, label: `${stat.label} in 7 days` })) : []),
  ];
  // Without current readings, an empty list of alerts does not mean that all is well.
  const isKnown = session.get()?.has_readings && !placements.some((one) => one.stale);
  const claim = html`<button class="button" onClick=${() => claimUser(name)}><${Icon} name="user" />This is me</button>`;

  return html`
    <${PageHead} title=${name} trail=${[["Overview", "./"]]} about=${name === me && "Your problems, jobs and usage"}>
      ${!session.get()?.user && (name === me ? html`<${AskName} class="button">Change user<//>` : claim)}
      <a class="button" href="usage${queryString({ by: "job", user: name })}">Usage by job</a>
    <//>
    <${SilentNodes} placements=${placements}>What ${name}'s jobs are doing there is unknown.<//>
    <${RecentFailure} user=${name} />
    <${FiringSection} filter=${{ concerns: name }} none=${name === me && isKnown && "No known problem concerns your jobs now."} />
    <${Stats} stats=${stats} />
    <${RunningJobs} user=${name} jobs=${jobs} />
    <${EndedJobs} user=${name} />
    <${UserCharts} name=${name} range=${range} />
    <${PostMortemSection} filter=${{ user: name }} />
    <${PastAlerts} alerts=${past.data?.alerts} />
  `;
}

/** @param {{name: string}} props */
export function UserPage({ name }) {
  /** @type {import("../../lib/poll.js").Polled<import("api").UserDetail>} */
  const polled = usePoll(apiUrl(`users/${encodeURIComponent(name)}`));
  return loaded(polled, (user) => html`<${UserDetail} user=${user} />`, { page: true });
}
