// Why a process ended, and what its GPU looked like just before.
import { apiUrl } from "../../lib/api.js";
import { dateTime, percent, size } from "../../lib/format.js";
import { links } from "../../lib/links.js";
import { usePoll } from "../../lib/poll.js";
import { route } from "../../lib/router.js";
import { now } from "../../lib/session.js";
import { html } from "../../lib/ui.js";
import { markersOf, useAlertsDuring } from "../../charts/gpu.js";
import { AlertTable } from "../../components/alert-table.js";
import { Evidence } from "../../components/finding.js";
import { Icon } from "../../components/icons.js";
import { PageHead, Section, dotted } from "../../components/layout.js";
import { JobLink, Place, User } from "../../components/names.js";
import { Pager } from "../../components/pager.js";
import { Causes, PostMortemTable, causeOf, headlineOf } from "../../components/postmortems.js";
import { Empty, loaded } from "../../components/states.js";
import { Table } from "../../components/table.js";
import { AlertsHead } from "./head.js";
import { Moment, SECONDS_BEFORE } from "./moment.js";

/** @typedef {import("api").PostMortem} PostMortem */
/** @typedef {import("../../lib/poll.js").Polled<import("api").PostMortemList>} PolledList */

const SECONDS_AFTER = 3 * 60;

export function PostMortemsPage() {
  /** @type {PolledList} */
  const polled = usePoll(apiUrl("postmortems", { cursor: route.use().query.get("cursor") }), 15);
  return html`
    <${AlertsHead} tab="Post-mortems" />
    <${Section} title="Failures, and ends on nearly full cards" note="latest first">
      ${loaded(polled, ({ postmortems, next }) =>
        postmortems.length
          ? html`<${PostMortemTable} postmortems=${postmortems} /><${Pager} next=${next} />`
          : html`<${Empty} icon="check" title="No failure has been seen">
              <p>When a process fails, or leaves a nearly full card, the cause and its last minutes are kept here.</p>
            <//>`,
      )}
    <//>
  `;
}

/** @param {{postmortem: PostMortem}} props */
function Holders({ postmortem: { holders, victim, confirmed, memory_total: total } }) {
  /** @type {import("../../components/table.js").Column<import("api").Holder>[]} */
  const columns = [
    {
      title: "Process",
      class: "wide",
      cell: ({ name, pid }) =>
        html`${name} ${pid === victim.pid && (confirmed ? html`<span class="tag critical">Died</span>` : html`<span class="tag">Ended</span>`)}`,
    },
    { title: "User", class: "name", cell: ({ user }) => html`<${User} name=${user} />` },
    { title: "Job", class: "name minor", cell: ({ job }) => html`<${JobLink} job=${job} />` },
    { title: "PID", class: "minor", numeric: true, cell: ({ pid }) => pid },
    { title: "Memory", numeric: true, cell: ({ memory_used: used }) => size(used) },
    {
      title: "Of the card",
      class: "minor",
      numeric: true,
      cell: ({ memory_used: used }) => percent(total && used != null ? (100 * used) / total : null),
    },
  ];
  return html`<${Table} label="Who held what" columns=${columns} rows=${holders} rowKey=${(/** @type {{pid: number}} */ row) => row.pid} />`;
}

/** @param {{postmortem: PostMortem}} props */
function Report({ postmortem }) {
  const { id, node, gpu, gpu_uuid: uuid, time, victim, confirmed, rank } = postmortem;
  const range = { name: null, since: time - SECONDS_BEFORE, until: time + SECONDS_AFTER };
  const alerts = useAlertsDuring({ node, gpu: uuid }, range).filter((alert) => postmortem.alert_ids.includes(alert.id));
  const markers = [
    ...markersOf(alerts),
    {
      time,
      level: confirmed ? "critical" : "info",
      label: `${victim.name} ${confirmed ? "died" : "ended"}`,
      href: links.postmortem(id),
    },
  ];
  const about = dotted(
    html`<${Place} node=${node} gpus=${[gpu]} />`,
    dateTime(time),
    rank != null && `rank ${rank}`,
    victim.job && html`<${JobLink} job=${victim.job} />`,
    causeOf(postmortem),
  );

  return html`
    <${PageHead} title=${headlineOf(postmortem)} about=${about}
      trail=${[
        ["Alerts", "alerts"],
        ["Post-mortems", "alerts/postmortems"],
      ]}>
      <a class="button" download href=${apiUrl(`postmortems/${encodeURIComponent(id)}/recording`)}
        title="gpuwatch replay FILE --serve shows it"><${Icon} name="download" />Download the recording</a>
    <//>
    <p class="lead">${postmortem.summary}</p>
    ${
      confirmed
        ? html`<${Causes} postmortem=${postmortem} />`
        : html`<${Section} title="What to do">
            <p class="panel padded fix">If it failed, paste its log into <a class="link" href="explain">Explain</a> for the cause and a fix.${
              alerts.length > 0 && " Each alert below has one too."
            }</p>
          <//>`
    }
    <${Section} title="Evidence"><div class="panel padded"><${Evidence} lines=${postmortem.evidence} /></div><//>
    <${Moment} node=${node} index=${gpu} uuid=${uuid} since=${range.since} until=${Math.min(now(), range.until)} alerts=${alerts} markers=${markers} />
    <${Section} title="Who held what" note="just before"><${Holders} postmortem=${postmortem} /><//>
    ${alerts.length > 0 && html`<${Section} title="Alerts at the time"><${AlertTable} alerts=${alerts} /><//>`}
  `;
}

/** @param {{id: string}} props */
export function PostMortemPage({ id }) {
  /** @type {import("../../lib/poll.js").Polled<PostMortem>} */
  const polled = usePoll(apiUrl(`postmortems/${encodeURIComponent(id)}`), Infinity);
  return loaded(polled, (postmortem) => html`<${Report} postmortem=${postmortem} />`, { page: true });
}
