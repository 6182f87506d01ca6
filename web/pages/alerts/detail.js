import { apiUrl } from "../../lib/api.js";
import { costOf, hitsJobs, lasted, levelOf, titleOf } from "../../lib/findings.js";
import { HOUR, counted, dateTime, duration, sentenceCase } from "../../lib/format.js";
import { links } from "../../lib/links.js";
import { usePoll } from "../../lib/poll.js";
import { now } from "../../lib/session.js";
import { html } from "../../lib/ui.js";
import { markersOf } from "../../charts/gpu.js";
import { Evidence, Fix } from "../../components/finding.js";
import { CopyButton, Marked } from "../../components/marked.js";
import { Mark } from "../../components/icons.js";
import { Facts, PageHead, Section, dotted } from "../../components/layout.js";
import { AlertPlace, Owner, Place } from "../../components/names.js";
import { AlertTags } from "../../components/problems.js";
import { PostMortemSection } from "../../components/postmortems.js";
import { SilenceButton } from "../../components/silence.js";
import { Notice, loaded } from "../../components/states.js";
import { Moment, SECONDS_BEFORE } from "./moment.js";

/** @typedef {import("api").AlertDetail} AlertDetail */

const SECONDS_AFTER = 10 * 60;
const MAX_SHOWN_SECONDS = 6 * HOUR;
const MAX_CHANGES = 8;

/** @type {Record<string, string>} */
const DELIVERY_LEVELS = { delivered: "resolved", refused: "critical", waiting: "warning" };

/** @param {{alert: AlertDetail}} props */
function Deliveries({ alert }) {
  return html`<ul class="steps panel padded">
    ${alert.deliveries.map(
      ({
        destination,
        recipient,
        status,
        reason,
        detail,
        sent_at: sentAt,
        error_at: errorAt,
        next_attempt_at: nextAt,
      }) => html`<li>
        <${Mark} level=${DELIVERY_LEVELS[status] ?? "info"} />
        <div>
          <strong>${dotted(destination, recipient, status === "no_destination" || status === "info" ? "Not sent" : sentenceCase(status))}</strong>
          ${reason !== status && html` <span class="tag">${reason.replaceAll("_", " ")}</span>`}
          <p class="note">${detail}</p>
          ${errorAt && html`<p class="note">Failed ${dateTime(errorAt)}</p>`}
          ${nextAt && html`<p class="note">${errorAt ? "Next try" : "Due"} in ${duration(Math.max(0, nextAt - now()))}</p>`}
          ${sentAt && html`<p class="note">${status === "delivered" ? "Sent" : "An earlier message was sent"} ${dateTime(sentAt)}</p>`}
        </div>
      </li>`,
    )}
  </ul>`;
}

/** @param {{silence: import("api").Silence}} props */
function SilencedBy({ silence }) {
  const { id, author, reason, maintenance, ended_at: endedAt, expires_at: expiresAt } = silence;
  return html`<${Notice}>
    <a class="link" href=${links.silence(id)}>${maintenance ? "Put in maintenance" : "Silenced"} by ${author}</a>
    ${" "}until ${dateTime(endedAt ?? expiresAt)}: ${reason}
  <//>`;
}

/** @param {{cause: import("api").Alert}} props */
const SymptomOf = ({ cause }) => html`<${Notice}>
  A symptom of <a class="link" href=${links.alert(cause.id)}>${titleOf(cause.kind)}</a> on ${cause.node}${
    cause.state === "resolved" && ", which has resolved"
  }: <${Marked} text=${cause.summary} />
<//>`;

/** @param {{changes: import("api").Change[]}} props */
function Timeline({ changes }) {
  const steps = changes.map((change, at) => {
    let text = `Now about ${counted(change.pids.length, "process", "processes")}`;
    if (change.state === "resolved") text = "Resolved";
    else if (at === 0 || changes[at - 1].state === "resolved") text = `Fired as ${change.severity}`;
    else if (change.severity !== changes[at - 1].severity) text = `Became ${change.severity}`;
    return html`<li>
      <${Mark} level=${levelOf(change)} />
      <div>${text}<p class="note">${dateTime(change.time)}</p></div>
    </li>`;
  });
  return html`<ol class="steps panel padded">${steps.slice(-MAX_CHANGES)}</ol>`;
}

/** @param {{alert: AlertDetail}} props */
function Aside({ alert }) {
  const others = (alert.nodes ?? []).filter((node) => node !== alert.node);
  /** @type {[string, import("../../lib/ui.js").Children][]} */
  const facts = [
    ["Where", html`<${AlertPlace} alert=${alert} />`],
    ["Also on", others.length > 0 && dotted(...others.map((node) => html`<${Place} node=${node} gpus=${[]} />`))],
    ["Owner", (alert.users.length > 0 || alert.job) && html`<${Owner} users=${alert.users} job=${alert.job} />`],
    ["Cost", costOf(alert)],
    [
      hitsJobs(alert) ? "Jobs hit" : "At risk",
      alert.at_risk?.length
        ? alert.at_risk.map(({ user, job }) => html`<div><${Owner} users=${user ? [user] : []} job=${job} /></div>`)
        : null,
    ],
    [alert.pids.length === 1 ? "PID" : "PIDs", alert.pids.join(", ")],
    ["Confidence", sentenceCase(alert.confidence)],
    ["Raised by", alert.source === "hub" ? "The hub" : "The node's agent"],
    ["Kind", html`<span class="mono">${alert.kind}</span>`],
  ];
  return html`<div class="stack">
    <${Section} title="Details"><div class="panel padded"><${Facts} facts=${facts} /></div><//>
    <${Section} title="Delivery"><${Deliveries} alert=${alert} /><//>
    <${Section} title="Timeline"><${Timeline} changes=${alert.changes} /><//>
  </div>`;
}

/** @param {{alert: AlertDetail}} props */
function Alert({ alert }) {
  const firing = alert.state === "firing";
  const until = Math.min(now(), firing ? Infinity : alert.time + SECONDS_AFTER, alert.started_at + MAX_SHOWN_SECONDS);
  const about = html`
    ${dotted(sentenceCase(alert.severity), `${firing ? "firing for" : "resolved after"} ${lasted(alert)}`, `started ${dateTime(alert.started_at)}`)}
    ${" "}<${AlertTags} alert=${alert} />`;

  return html`
    <${PageHead} title=${alert.title} mark=${html`<${Mark} level=${levelOf(alert)} />`} trail=${[["Alerts", "alerts"]]} about=${about}>
      ${firing && html`<${SilenceButton} alert=${alert} />`}
    <//>
    <p class="lead"><${Marked} text=${alert.summary} /></p>
    ${alert.silence && html`<${SilencedBy} silence=${alert.silence} />`}
    ${alert.inhibitor && html`<${SymptomOf} cause=${alert.inhibitor} />`}
    <div class="with-aside">
      <div class="stack">
        <${Section} title="What to do" actions=${html`<${CopyButton} text=${alert.fix} label="Copy the fix" />`}>
          <div class="panel padded"><${Fix} text=${alert.fix} /></div>
        <//>
        ${
          alert.evidence.length > 0 &&
          html`<${Section} title="Evidence"><div class="panel padded"><${Evidence} lines=${alert.evidence} /></div><//>`
        }
        ${
          alert.gpu_uuids.length > 0 &&
          html`<${Moment} node=${alert.node} index=${alert.gpus[0]} uuid=${alert.gpu_uuids[0]} kind=${alert.kind}
          since=${alert.started_at - SECONDS_BEFORE} until=${until} alerts=${[alert]} markers=${markersOf([alert])} />`
        }
        <${PostMortemSection} filter=${{ alert: alert.id }} />
      </div>
      <${Aside} alert=${alert} />
    </div>
  `;
}

/** @param {{id: string}} props */
export function AlertPage({ id }) {
  /** @type {import("../../lib/poll.js").Polled<AlertDetail>} */
  const polled = usePoll(apiUrl(`alerts/${encodeURIComponent(id)}`));
  return loaded(polled, (alert) => html`<${Alert} alert=${alert} />`, { page: true });
}
