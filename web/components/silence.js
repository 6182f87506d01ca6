// The Silence button and its dialog. The defaults let an alert be silenced in two clicks.
import { onText, useAction } from "../lib/action.js";
import { apiUrl, refreshAll, request } from "../lib/api.js";
import { belongsTo, jobName, titleOf } from "../lib/findings.js";
import { counted, gpuList } from "../lib/format.js";
import { links } from "../lib/links.js";
import { usePoll } from "../lib/poll.js";
import { limitedUser, logIn, session, useMe } from "../lib/session.js";
import { html, shared, useLayoutEffect, useState } from "../lib/ui.js";
import { Dialog } from "./dialog.js";
import { Icon } from "./icons.js";
import { FormError, Notice } from "./states.js";
import { TokenField } from "./token-field.js";

/** @typedef {import("../lib/findings.js").Problem} Problem */
/** @typedef {Partial<import("api").NewSilence>} Scope */

const DURATIONS = { "1h": "1 hour", "4h": "4 hours", "1d": "1 day", "7d": "1 week", "30d": "30 days" };
const DEFAULT_REASON = "Known, and being dealt with";
const MATCHERS = { node: "Node", gpu: "GPU", user: "User", job: "Job" };
// The preview waits for a pause in typing, so that a half-typed host list is not reported as an error.
const PREVIEW_AFTER_MS = 400;

// The shell draws the dialog, so that it stays open if the alert's row leaves the list.
const openDialog = shared(/** @type {{alert?: Problem} | null} */ (null));

/** @param {{alert?: Problem, compact?: boolean}} props With no alert, the dialog asks what to match. */
export function SilenceButton({ alert, compact }) {
  const user = limitedUser();
  const style = compact ? "button small quiet" : "button";
  if (alert?.silenced_by) return html`<a class=${style} href=${links.silence(alert.silenced_by)}>See silences</a>`;
  if (alert && user && !belongsTo(alert, user)) return null;
  return html`<button class=${style} onClick=${() => openDialog.set({ alert })}>
    <${Icon} name="silence" />${alert ? "Silence" : "New silence"}
  </button>`;
}

/** @type {(problem: Problem) => Scope} */
const scopeOf = ({ id, others }) => ({ alert_id: id, alert_scope: others ? "node" : "gpu" });

/** @param {Pick<Problem, "kind" | "node" | "gpus">} alert */
const describe = ({ kind, node, gpus }) => `${titleOf(kind)} on ${node}${gpus.length ? `, ${gpuList(gpus)}` : ""}`;

/** @param {{alert: Problem, scope: Scope, setScope: (scope: Scope) => void}} props */
function AlertScopes({ alert, scope, setScope }) {
  /** @type {[string, Scope][]} */
  const scopes = [[describe(alert), scopeOf(alert)]];
  const every = limitedUser() ? "Every alert of yours" : "Every alert";
  if (alert.job)
    scopes.push([
      `${every} about ${alert.job.workload ?? jobName(alert.job)}`,
      { alert_id: alert.id, alert_scope: "job" },
    ]);
  scopes.push([`${every} on ${alert.node}`, { node: alert.node }]);
  return html`<fieldset class="field">
    <legend>What</legend>
    ${scopes.map(
      ([text, option]) => html`<label class="option">
        <input type="radio" name="scope" checked=${JSON.stringify(option) === JSON.stringify(scope)} onChange=${() => setScope(option)} />${text}
      </label>`,
    )}
  </fieldset>`;
}

/** @param {{scope: Scope, setScope: (scope: Scope) => void}} props */
function Matchers({ scope, setScope }) {
  const user = limitedUser();
  return html`<div class="form-row">
    ${Object.entries(MATCHERS).map(
      ([name, label]) => html`<label class="field">
        <span>${label}</span>
        <input name=${name} placeholder=${(name === "user" && user) || "Any"} disabled=${name === "user" && Boolean(user)}
          onInput=${onText((text) => setScope({ ...scope, [name]: text.trim() || undefined }))} />
      </label>`,
    )}
  </div>
  <p class="note">Lists, wildcards and Slurm host lists work: <code>gpu[01-04]</code>, <code>0,1</code>, <code>serving/vllm-*</code></p>`;
}

/** @param {{scope: Scope}} props */
function Preview({ scope }) {
  const wanted = Object.values(scope).some(Boolean) ? apiUrl("silences/preview", scope) : null;
  const [url, setUrl] = useState(wanted);
  useLayoutEffect(() => {
    const timer = setTimeout(() => setUrl(wanted), PREVIEW_AFTER_MS);
    return () => clearTimeout(timer);
  }, [wanted]);
  /** @type {import("../lib/poll.js").Polled<import("api").SilencePreview>} */
  const { data, error } = usePoll(url, 10);
  if (error) return html`<${Notice} level="warning">${error.message}<//>`;
  if (!data) return null;
  const more = data.alert_count - data.alerts.length;
  return html`
    ${data.warnings.map((warning) => html`<${Notice} level="warning">${warning}<//>`)}
    <div>
      <strong>${data.alert_count ? `Covers ${counted(data.alert_count, "firing alert")}` : "Covers no alert that is firing now"}</strong>
      ${data.alerts.map((alert) => html`<div class="note">${[describe(alert), ...alert.users].join(" · ")}</div>`)}
      ${more > 0 && html`<div class="note">and ${more} more</div>`}
    </div>
  `;
}

/** @param {{alert?: Problem}} props */
function SilenceForm({ alert }) {
  const me = useMe();
  const [scope, setScope] = useState(/** @type {Scope} */ (alert ? scopeOf(alert) : {}));
  const [duration, setDuration] = useState("1d");
  const [reason, setReason] = useState("");
  const [token, setToken] = useState("");
  const { can_write: canWrite, hub } = session.use() ?? {};
  const needsToken = !canWrite;
  const close = () => openDialog.set(null);
  const { run, busy, error } = useAction(async () => {
    if (needsToken) await logIn(token);
    const json = { ...scope, duration, reason: reason.trim() || DEFAULT_REASON, author: me || undefined };
    await request(apiUrl("silences"), { method: "POST", json });
    close();
    refreshAll();
  });

  return html`<${Dialog} title=${alert ? "Silence this alert" : "New silence"} onClose=${close}>
    <form class="form" onSubmit=${run}>
      <p class="note">No messages are sent while it lasts. The alerts stay on the dashboard.</p>
      ${hub && html`<${Notice} level="warning">This silences only the agent. <a class="link" href=${hub}>Its hub</a> goes on sending.<//>`}
      <${alert ? AlertScopes : Matchers} alert=${alert} scope=${scope} setScope=${setScope} />
      <div class="form" aria-live="polite"><${Preview} scope=${scope} /></div>
      <label class="field">
        <span>For</span>
        <select value=${duration} onChange=${onText(setDuration)}>
          ${Object.entries(DURATIONS).map(([value, text]) => html`<option value=${value}>${text}</option>`)}
        </select>
      </label>
      <label class="field">
        <span>Reason</span>
        <input value=${reason} maxlength="1000" placeholder=${DEFAULT_REASON} onInput=${onText(setReason)} />
      </label>
      ${needsToken && html`<${TokenField} value=${token} onChange=${setToken} writing />`}
      <${FormError} error=${error} />
      <div class="form-end">
        <button type="button" class="button" onClick=${close}>Cancel</button>
        <button class="button primary" aria-busy=${busy}>Silence</button>
      </div>
    </form>
  <//>`;
}

export function SilenceDialog() {
  const wanted = openDialog.use();
  return wanted && html`<${SilenceForm} alert=${wanted.alert} />`;
}
