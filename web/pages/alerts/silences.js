import { once, useAction } from "../../lib/action.js";
import { apiUrl, refreshAll, request } from "../../lib/api.js";
import { titleOf } from "../../lib/findings.js";
import { DASH, dateTime, duration } from "../../lib/format.js";
import { usePoll } from "../../lib/poll.js";
import { queryString, route } from "../../lib/router.js";
import { now, session, useMe } from "../../lib/session.js";
import { html, shared, useEffect, useRef } from "../../lib/ui.js";
import { Choice, Section } from "../../components/layout.js";
import { Pager } from "../../components/pager.js";
import { SilenceButton } from "../../components/silence.js";
import { Empty, FormError, Notice, loaded } from "../../components/states.js";
import { Table } from "../../components/table.js";
import { AlertsHead } from "./head.js";

/** @typedef {import("api").SilenceView} Silence */

/** @param {Silence} silence */
const covers = ({ kind, node, gpu_label: gpu, user, job_label: job, maintenance }) =>
  [
    maintenance ? "Maintenance" : kind ? titleOf(kind) : "Every alert",
    node && `on ${node}`,
    gpu && (/^(GPU|MIG)-/i.test(gpu) ? "" : "GPU ") + gpu,
    user && `of ${user}`,
    job && `job ${job}`,
  ].filter(Boolean);

/** @param {Silence} silence */
const endOf = ({ active, expires_at: expiresAt, ended_at: endedAt }) =>
  active ? `in ${duration(expiresAt - now())}` : dateTime(endedAt ?? expiresAt);

const justEnded = shared(/** @type {Silence | null} */ (null));

/** @param {Silence} silence */
const pathOf = ({ id }) => `silences/${encodeURIComponent(id)}`;

/** @param {{silence: Silence}} props */
function Undo({ silence }) {
  const { run, error } = useAction(async () => {
    await request(apiUrl(`${pathOf(silence)}/restore`), { method: "POST" });
    justEnded.set(null);
    refreshAll();
  });
  // The End now button is gone, and the next row's must not take its place under a second Enter.
  const notice = useRef(/** @type {HTMLElement | null} */ (null));
  useEffect(() => notice.current?.focus(), []);
  return html`<div role="status" tabindex="-1" ref=${notice}><${Notice}>Ended: ${covers(silence).join(" ")}.${" "}
    <button class="link" onClick=${once(run)}>Undo</button><//></div><${FormError} error=${error} />`;
}

/** @param {{silence: Silence}} props */
function EndButton({ silence }) {
  const me = useMe();
  const { run, error } = useAction(async () => {
    await request(apiUrl(pathOf(silence), { author: me }), { method: "DELETE" });
    justEnded.set(silence);
    refreshAll();
  });
  if (silence.can_end)
    return html`<button class="button small" onClick=${once(run)}>End now</button><${FormError} error=${error} />`;
  if (!silence.active)
    return html`<span class="note">${silence.ended_by ? `Ended by ${silence.ended_by}` : "Expired"}</span>`;
  return !session.get()?.can_write && html`<a class="link note" href="login?next=silences">Log in to end it</a>`;
}

/** @type {import("../../components/table.js").Column<Silence>[]} */
const COLUMNS = [
  {
    title: "Covers",
    class: "wide wrap",
    cell: (silence) => {
      const [what, ...where] = covers(silence);
      return html`<strong>${what}</strong> <span class="note">${where.join(" · ")}</span><div>${silence.reason}</div>
        <div class="note phone-only">By ${silence.author} · ${silence.active ? "ends" : "ended"} ${endOf(silence)}</div>`;
    },
  },
  { title: "By", class: "name minor", cell: (silence) => silence.author },
  {
    title: "Firing",
    class: "minor",
    numeric: true,
    cell: ({ alert_count: count, node, gpu, user, job, kind }) =>
      count ? html`<a class="link" href="alerts${queryString({ node, gpu, user, job, kind })}">${count}</a>` : DASH,
  },
  { title: "Ends", class: "minor", numeric: true, cell: endOf },
  { title: "Action", class: "phone-wrap", numeric: true, cell: (silence) => html`<${EndButton} silence=${silence} />` },
];

export function SilencesPage() {
  const { query } = route.use();
  const id = query.get("id");
  const state = id || query.get("state") === "all" ? "all" : "";
  /** @type {import("../../lib/poll.js").Polled<import("api").SilencePage>} */
  const polled = usePoll(apiUrl("silences", { state, id, cursor: query.get("cursor") }), 5);
  const ended = justEnded.use();
  useEffect(() => () => justEnded.set(null), []);
  const actions = html`
    <${Choice} label="Silences to show" name="state" value=${id ? null : state} options=${[
      ["", "In force"],
      ["all", "All"],
    ]} clear=${["cursor", "id"]} />
    <${SilenceButton} />
  `;
  return html`
    <${AlertsHead} tab="Silences" />
    <${Section} title=${id ? "One silence" : "Silences"} actions=${actions}>
      ${ended && html`<${Undo} key=${ended.id} silence=${ended} />`}
      ${loaded(polled, ({ silences, next }) =>
        silences.length
          ? html`<${Table} label="Silences" columns=${COLUMNS} rows=${silences} rowKey=${(/** @type {Silence} */ row) => row.id} />
              <${Pager} next=${next} />`
          : html`<${Empty} icon="silence" title=${id ? "That silence is no longer kept" : "Nothing is silenced"}>
              <p>A silence stops the messages about an alert, a job or a node for a while.</p>
            <//>`,
      )}
    <//>
  `;
}
