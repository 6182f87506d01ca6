import { once, useAction } from "../../lib/action.js";
import { apiUrl, refreshAll, request } from "../../lib/api.js";
import { titleOf } from "../../lib/findings.js";
import { DASH, dateTime, duration } from "../../lib/format.js";
import { usePoll } from "../../lib/poll.js";
import { queryString, route } from "../../lib/router.js";
import { now, session } from "../../lib/session.js";
import { html, shared, useEffect } from "../../lib/ui.js";
import { Choice, Section } from "../../components/layout.js";
import { Pager } from "../../components/pager.js";
import { SilenceButton } from "../../components/silence.js";
import { Empty, FormError, Notice, loaded } from "../../components/states.js";
import { Table } from "../../components/table.js";
import { AlertsHead } from "./head.js";

/** @typedef {import("api").SilenceView} Silence */

// The first eight digits of a UUID are enough to tell a node's GPUs apart.
const UUID = /((?:GPU|MIG)-[0-9a-f]{8})-[0-9a-f-]+/gi;

/** @param {Silence} silence */
const covers = ({ kind, node, gpu, user, job, maintenance }) =>
  [
    maintenance ? "Maintenance" : kind ? titleOf(kind) : "Every alert",
    node && `on ${node}`,
    gpu && (/^(GPU|MIG)-/i.test(gpu) ? "" : "GPU ") + gpu.replace(UUID, "$1"),
    user && `of ${user}`,
    job && `job ${job}`,
  ].filter(Boolean);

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
  return html`<div role="status"><${Notice}>Ended: ${covers(silence).join(" ")}.${" "}
    <button class="link" onClick=${once(run)}>Undo</button><//></div><${FormError} error=${error} />`;
}

/** @param {{silence: Silence}} props */
function EndButton({ silence }) {
  const { run, error } = useAction(async () => {
    await request(apiUrl(pathOf(silence)), { method: "DELETE" });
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
      return html`<strong>${what}</strong> <span class="note">${where.join(" · ")}</span><div>${silence.reason}</div>`;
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
  {
    title: "Ends",
    numeric: true,
    cell: (silence) =>
      silence.active ? `in ${duration(silence.expires_at - now())}` : dateTime(silence.ended_at ?? silence.expires_at),
  },
  { title: "Action", numeric: true, cell: (silence) => html`<${EndButton} silence=${silence} />` },
];

export function SilencesPage() {
  const { query } = route.use();
  const state = query.get("state") === "all" ? "all" : "";
  /** @type {import("../../lib/poll.js").Polled<import("api").SilencePage>} */
  const polled = usePoll(apiUrl("silences", { state, cursor: query.get("cursor") }), 5);
  const ended = justEnded.use();
  useEffect(() => () => justEnded.set(null), []);
  const actions = html`
    <${Choice} label="Silences to show" name="state" value=${state} options=${[
      ["", "In force"],
      ["all", "All"],
    ]} clear=${["cursor"]} />
    <${SilenceButton} />
  `;
  return html`
    <${AlertsHead} tab="Silences" />
    <${Section} title="Silences" actions=${actions}>
      ${ended && html`<${Undo} key=${ended.id} silence=${ended} />`}
      ${loaded(polled, ({ silences, next }) =>
        silences.length
          ? html`<${Table} label="Silences" columns=${COLUMNS} rows=${silences} rowKey=${(/** @type {Silence} */ row) => row.id} />
              <${Pager} next=${next} />`
          : html`<${Empty} icon="silence" title="Nothing is silenced">
              <p>A silence stops the messages about an alert, a job or a node for a while.</p>
            <//>`,
      )}
    <//>
  `;
}
